"""Assemble metrics into a report, and write it as HTML, JSON, tables and plots."""

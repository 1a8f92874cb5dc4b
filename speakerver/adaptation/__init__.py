"""Fit a model to a directory of speakers."""

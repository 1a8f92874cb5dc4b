"""Verification, monitoring and enrollment on live audio. A decoder schedules tasks, which may run in another process.

A stream is divided into consecutive windows of a few seconds of speech. Only the last, open window is analyzed.
"""

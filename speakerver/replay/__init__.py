"""Replay detection: whether a recording, or a part of it, was enrolled or accepted before."""

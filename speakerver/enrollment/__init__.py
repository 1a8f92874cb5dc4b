"""Build a profile from one speaker's recordings."""

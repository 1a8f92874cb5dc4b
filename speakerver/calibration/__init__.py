"""Fit a model's calibration on trials between speakers who are not in its training data."""

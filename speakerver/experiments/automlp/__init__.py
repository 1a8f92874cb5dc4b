"""Breuel and Shafait's comparison of AutoMLP with grid searches."""

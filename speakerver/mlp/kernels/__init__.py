"""The compiled training loops: the only numba code in the package."""

"""Voice activity detection, spectral features and quality measures."""

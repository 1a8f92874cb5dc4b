"""The HTTP service and its browser page. Needs the `serve` extra."""

"""Trial lists, error rates and reports."""

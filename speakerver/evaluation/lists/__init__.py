"""Trial lists, keys and score files."""

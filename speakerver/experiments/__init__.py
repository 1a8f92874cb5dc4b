"""The experiments of the two papers that the learner implements, on any data."""

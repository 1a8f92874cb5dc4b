"""Scoring back ends: the speaker MLPs, cosine similarity and score normalization."""

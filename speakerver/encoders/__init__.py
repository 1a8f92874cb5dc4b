"""Encoders: from a speech segment to frame features and embeddings."""

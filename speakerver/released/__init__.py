"""Scoring for models of formats 1 and 2. Imported only when such a model is used."""

"""Enrollment and scoring against a store, for `Verifier` and for the evaluation."""

"""Telephone calls: a key registers a request under a call ID, and an adapter then supplies the call's audio."""

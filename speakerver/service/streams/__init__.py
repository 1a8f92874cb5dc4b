"""Verification of live audio. `session` and `claims` are independent of the transport; `websocket` is one transport."""

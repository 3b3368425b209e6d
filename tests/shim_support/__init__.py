"""Helpers for testing the shim: a driven worker, the daemon's end of the protocol, and a simulated GPU."""

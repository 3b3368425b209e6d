"""Warn of a job that is using up the host, and stop it."""

"""Plumbing that knows nothing of GPUs: text, units, errors, files and child processes."""

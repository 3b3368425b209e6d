"""Refuse an allocation that cannot fit. Read gate.py, and then refusals.py."""

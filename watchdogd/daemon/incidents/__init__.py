"""Open an incident, store it, and announce it."""

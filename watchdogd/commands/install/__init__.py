"""Putting the service on a host, and taking it away."""

"""Sensors read the host and its processes. Nothing here changes them."""

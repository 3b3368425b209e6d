"""Builds and drives a QEMU guest, where memory can really run out. Start at guest.py and images.py."""

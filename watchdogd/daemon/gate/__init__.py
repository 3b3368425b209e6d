"""Refuse an allocation that cannot fit."""

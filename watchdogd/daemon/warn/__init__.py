"""Warn of a job whose growth will soon use up its memory."""

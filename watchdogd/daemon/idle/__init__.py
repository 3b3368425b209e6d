"""Remind of jobs that hold GPU memory and do no work."""

"""The model of the host: its memory, its processes and their jobs."""

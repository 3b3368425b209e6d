"""What the daemon does to processes and to the host."""

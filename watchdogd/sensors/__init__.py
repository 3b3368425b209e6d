"""What the daemon reads. Nothing here acts."""

"""Keep the daemon's view of the host current."""

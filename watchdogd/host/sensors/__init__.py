"""Read the host. Nothing here changes it."""

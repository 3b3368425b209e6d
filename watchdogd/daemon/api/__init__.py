"""Answer commands, and publish metrics."""

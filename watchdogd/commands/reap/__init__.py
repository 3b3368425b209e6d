"""What `orphans` and `reap` do, with or without a daemon."""

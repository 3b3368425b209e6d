"""The helper process that does all ptrace, and the daemon's link to it."""

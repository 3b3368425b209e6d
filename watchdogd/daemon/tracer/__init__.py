"""The helper process that does all ptrace, and the link to it."""

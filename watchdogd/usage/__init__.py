"""The command line described as data, for the completion scripts and the man page."""

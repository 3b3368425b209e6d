"""The requests that commands make of the daemon, and its answers."""

"""How the daemon talks to the journal, to systemd, to its clients and to the shims."""

"""What the daemon keeps for people to read afterwards."""

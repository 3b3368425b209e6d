"""Act on the host: signals, MPS and reclaim. Nothing here decides when."""

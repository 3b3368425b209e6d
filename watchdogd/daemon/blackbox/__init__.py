"""Record the host's history, and explain a boot that ended badly."""

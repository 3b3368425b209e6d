"""Find where in a libcuda the probes go."""

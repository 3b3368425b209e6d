"""Find every libcuda on the host, and keep it probed."""

"""Send alerts to URLs, and keep those that have not arrived."""

"""`doctor`: what works on this host, what does not, and the remedy."""

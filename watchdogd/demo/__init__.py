"""The simulated GPU, and the demo that runs on it."""

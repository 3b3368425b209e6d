"""What the daemon decides: samples in, decisions out, and the time passed in."""

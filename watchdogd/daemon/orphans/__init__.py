"""Find and end GPU workers whose parent has died."""

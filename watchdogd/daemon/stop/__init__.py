"""Stop the job that is using up the host."""

"""Tell a job's owner of an incident."""

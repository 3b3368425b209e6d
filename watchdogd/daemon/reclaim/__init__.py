"""Take memory back from caches and pools, which harms no job."""

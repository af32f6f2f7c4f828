"""A run's identity, its lock, and the list of the files that it wrote."""

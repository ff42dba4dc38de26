"""Chooses the cache entries of a job, builds those that are missing, and finds a stored run's."""

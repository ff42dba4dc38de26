"""One interface for each kernel. Those for a particular device lie in `triton` and `cpu`."""

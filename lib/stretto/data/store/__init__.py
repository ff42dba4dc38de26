"""Tokens in the cache, packed into rows, and the order in which rows are served."""

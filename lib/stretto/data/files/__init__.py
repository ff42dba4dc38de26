"""Finds the sources that a config names, and reads their rows."""

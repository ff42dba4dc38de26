"""Stretto against other tensor-parallel libraries, on the same blocks and tokens, over the same link."""

"""Tokenizers, and the tokens and targets that they make of records."""

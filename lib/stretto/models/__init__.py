"""The built-in language model. This file imports nothing, so that its config loads without torch."""

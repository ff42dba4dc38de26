"""The newer model families, beside transformers and under overlap."""

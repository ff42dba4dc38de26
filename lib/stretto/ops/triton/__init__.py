"""CUDA kernels. Each module mirrors the one of the same name in `stretto.ops`, which holds its reference."""

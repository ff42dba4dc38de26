"""One command for a short time on a GPU: the check, the GPU tests and the headline benchmarks."""

"""Kernels that only a CUDA GPU uses. Each must match the portable code in a trial before it is trusted."""

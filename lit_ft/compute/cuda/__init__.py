"""Kernels that only a CUDA GPU uses. Each must match plain PyTorch code in a trial before it is trusted."""

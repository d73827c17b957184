"""Triton kernels of the drafters, each beside its PyTorch reference."""

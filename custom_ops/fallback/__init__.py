"""Kernels made of PyTorch's own, for a device that has none of ours."""

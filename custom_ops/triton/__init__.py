"""Triton kernels, one source for CUDA and ROCm. Importing the modules here needs Triton."""

"""Calls to the CUDA kernels."""

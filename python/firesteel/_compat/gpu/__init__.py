"""CUDA and Triton."""

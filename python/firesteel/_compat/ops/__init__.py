"""Operators and their registered kernels."""

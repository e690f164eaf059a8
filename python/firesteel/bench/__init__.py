"""Measuring a model under several compilers, each in a fresh process. This imports no torch."""

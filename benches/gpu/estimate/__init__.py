"""Counts of what the GPU's benchmark would launch and move on an H100. It needs no GPU."""

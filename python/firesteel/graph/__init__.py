"""Passes and analyses on ATen graphs, using the fake tensors in `node.meta["val"]`."""

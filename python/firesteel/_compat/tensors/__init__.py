"""Real and fake tensors, their symbolic sizes and their autograd nodes."""

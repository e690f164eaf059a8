"""Rewrites that keep the logits of a cross entropy, or what is computed from them, out of memory."""

"""Backward under `create_graph=True` or `is_grads_batched=True`, compiled when it is first run.

A block's graph is traced again together with its derivatives. The values that its forward saved
are found in that trace by their names, and become inputs, so forward does not run twice.
"""

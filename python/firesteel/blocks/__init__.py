"""Cutting a graph into blocks, and compiling each distinct one once.

A graph is Dynamo's, or any other with fake tensors in `meta["example_value"]` or `meta["val"]`.
"""

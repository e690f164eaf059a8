from . import graph, index, launch, pytree

__all__ = ["graph", "index", "launch", "pytree"]

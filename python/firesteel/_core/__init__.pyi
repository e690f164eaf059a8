from . import checksum, graph, index, launch, pytree

__all__ = ["checksum", "graph", "index", "launch", "pytree"]

from . import checksum, graph, index, launch, lstm, pytree

__all__ = ["checksum", "graph", "index", "launch", "lstm", "pytree"]

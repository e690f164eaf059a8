from . import checksum, graph, index, launch, lstm, pytree, snapshot

__all__ = ["checksum", "graph", "index", "launch", "lstm", "pytree", "snapshot"]

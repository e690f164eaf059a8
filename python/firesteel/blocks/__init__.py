"""Finding the repeated blocks of a graph, and compiling each once.

`compile_graph(gm, example_inputs, options, session) -> callable`
    `gm` is Dynamo's graph, or any graph with fake tensors in `meta["example_value"]` or
    `meta["val"]`. It counts `blocks` and `unique_blocks`.

`compile_with_instances(...)`
    The same, and with it an `Instance` and the compiled block for each piece, for reports.

`difference(first, second)`
    Why two instances do not share a block.
"""

from .compiler import compile_graph, compile_with_instances
from .instances import Instance, Operation, difference

__all__ = ["Instance", "Operation", "compile_graph", "compile_with_instances", "difference"]

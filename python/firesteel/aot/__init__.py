"""From a Dynamo graph to a callable: AOTAutograd around the pipeline, behind the disk cache.

`start_block(gm, example_inputs, key, options, session, backlog, weights) -> StartedBlock`
    `gm` is a Dynamo graph, whole or a piece cut out of one, that returns a tuple.
    `example_inputs` are Dynamo's real inputs or, for a piece, the fake tensors and SymInts in
    `meta["example_value"]`. `key` is a hash of the graph and of its inputs' metadata that is the
    same in every process, or None when there is none, and then the disk cache is not used.
    `weights` are the positions of the inputs to freeze, and `key` has to cover them.
    It counts kernels, fallback and library ops, and cache hits and misses.
    Other threads build the kernels until the result is called, which gives the `CompiledBlock`.

`CompiledBlock`
    `call(*args)` runs the block and returns a sequence.
    `admits(example_inputs)` says whether another instance of the block may run it, and if so
    installs, for that instance's symbolic sizes, the guards that compiling added.
    `direct` is the boxed inference callable (it takes one list, empties it and returns a
    sequence) when AOTAutograd's wrappers would add nothing that matters, and otherwise None.
    `programs` holds the inference Program, or the forward and the backward.
"""

from .backlog import Backlog
from .block import CompiledBlock, StartedBlock, ready, start_block

__all__ = ["Backlog", "CompiledBlock", "StartedBlock", "ready", "start_block"]

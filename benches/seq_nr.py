"""Match backward nodes to forward ones, beside torch's function, up to 1,000,000 nodes.

python benches/seq_nr.py [largest size]
"""

import sys
import time
import timeit
from functools import partial

from rich.console import Console
from rich.table import Table
from torch import fx, nn
from torch._functorch._aot_autograd.utils import copy_fwd_metadata_to_bw_nodes

from firesteel._core.graph import seq_nr_owners
from firesteel.graph.provenance import attribute_backward


def joint_graph(size: int) -> fx.GraphModule:
    """A third of the nodes are forward, and each has two backward nodes."""
    gm = fx.GraphModule(nn.Module(), fx.Graph())
    forward = size // 3
    for i in range(size):
        meta = gm.graph.call_function(int, name=f"node{i}").meta
        if i < forward:
            meta.update(seq_nr=i, partitioner_tag="is_forward", nn_module_stack={}, stack_trace="")
        else:
            meta.update(seq_nr=(size - 1 - i) // 2, partitioner_tag="is_backward")
    return gm


def main(largest: int) -> None:
    table = Table("nodes", "torch", "firesteel, FX graph", "firesteel, table", title="ns a node")
    size = 1000
    while size <= largest:
        gm = joint_graph(size)
        numbers = [node.meta["seq_nr"] for node in gm.graph.nodes]
        backward = bytes(node.meta["partitioner_tag"] == "is_backward" for node in gm.graph.nodes)
        calls = (
            partial(copy_fwd_metadata_to_bw_nodes, gm),
            partial(attribute_backward, gm),
            partial(seq_nr_owners, numbers, backward),
        )
        times = [min(timeit.repeat(c, timer=time.process_time, number=1, repeat=3)) for c in calls]
        table.add_row(f"{size:,}", *(f"{seconds / size * 1e9:.0f}" for seconds in times))
        size *= 10
    Console().print(table)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)

"""`freeze=True`: work that depends on weights alone leaves the graph, to be done once.

The rewrites only arrange for more such work. None of them sees a weight's values, so the graph
serves every instance of its block and may be stored on disk.
"""

from collections.abc import Callable, Collection, Mapping

from torch.fx import Graph, GraphModule, Node

from ...ir.target import Packing
from ...runtime.prologue import Recipe
from .batch_norm import fold_batch_norms
from .constants import Constants
from .hoist import hoist_constants
from .matmuls import arrange_matmul_weights
from .packing import pack_weights


def freeze(
    gm: GraphModule,
    weights: Collection[int],
    find_packable: Callable[[Graph], Mapping[Node, Packing]],
) -> tuple[Recipe, ...]:
    """Moves work on `weights`, positions of inputs, into recipes. Their results are new inputs."""
    constants = Constants(gm.graph, weights)
    fold_batch_norms(gm.graph, constants)
    arrange_matmul_weights(gm.graph, constants)
    pack_weights(find_packable(gm.graph), constants)
    return hoist_constants(gm, constants)

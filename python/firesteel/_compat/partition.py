"""torch's partitioner, and what its graphs say of their inputs and outputs."""

import torch
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition as min_cut

__all__ = ["inputs_written_afterwards", "min_cut"]


def inputs_written_afterwards(forward: torch.fx.Graph) -> list[torch.fx.Node]:
    """The inputs whose new values the graph returns, for AOTAutograd's wrapper to copy in."""
    written = [
        output.mutated_input
        for output in forward.output_node().meta.get("desc") or ()
        if isinstance(output, InputMutationAOTOutput)
    ]
    return [n for n in forward.find_nodes(op="placeholder") if n.meta.get("desc") in written]

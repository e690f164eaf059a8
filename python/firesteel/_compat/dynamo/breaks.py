"""Why Dynamo ended a graph."""

from torch.fx import GraphModule


def ends_at_a_break(gm: GraphModule) -> bool:
    """Tell whether more of the user's function runs after this graph."""
    reason = getattr(gm, "compile_subgraph_reason", None)
    return bool(reason and reason.graph_break)

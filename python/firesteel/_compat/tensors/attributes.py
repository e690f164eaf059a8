"""The private attributes of a tensor."""

import torch

# Those that tell of its memory or its history.
PRIVATE_TENSOR_STATE = frozenset(
    {"_base", "_cdata", "_grad", "_is_alias_of", "_is_view", "_is_zerotensor", "_version"}
)


def without_dynamos_marks(tensor: torch.Tensor) -> dict[str, object]:
    """Copy its `__dict__`, less what `mark_dynamic` and the like have put there."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_dynamo")}

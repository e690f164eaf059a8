"""torch's table of container types, which the Rust flattener reads on every call."""

from torch.utils._pytree import SUPPORTED_NODES as REGISTERED_TYPES
from torch.utils._pytree import TreeSpec as TorchTreeSpec

__all__ = ["REGISTERED_TYPES", "TorchTreeSpec"]

"""DTensor's placement types."""

from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = ["DTensorSpec", "StridedShard"]

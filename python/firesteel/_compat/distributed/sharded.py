"""DTensors and the results of collectives. Importing them is slow, so that is left to the user."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, cast

import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def is_dtensor(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def placement_types() -> list[type]:
    """List torch's own placements, which are constants that compare by value."""
    library = sys.modules.get("torch.distributed.tensor.placement_types")
    kinds = ("Shard", "Replicate", "Partial", "_StridedShard")
    return [] if library is None else [getattr(library, name) for name in kinds]


def is_group_or_mesh(example: object) -> bool:
    """Whether it is a process group or a mesh, which newer versions pass to an ATen graph."""
    return type(getattr(example, "real_obj", example)).__name__ in ("DeviceMesh", "ProcessGroup")


def local_of(dtensor: torch.Tensor) -> torch.Tensor:
    return cast("DTensor", dtensor)._local_tensor


def placements_in(subclass_meta: Any) -> "tuple[Placement, ...] | None":
    """Read the placements in AOTAutograd's recipe for a DTensor. None for a plain tensor's."""
    if not hasattr(subclass_meta, "attrs"):
        return None
    first = subclass_meta.meta[0] if isinstance(subclass_meta.meta, tuple) else ()
    return getattr(first, "placements", first)


@contextmanager
def gradients_reaching_async_inputs(example_inputs: Sequence[Any]) -> Iterator[None]:
    """Let the tensor inside each `AsyncCollectiveTensor` require a gradient if its wrapper does.

    Newer versions of AOTAutograd trace that one, and its gradient would silently be lost.
    """
    from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta

    module = sys.modules.get("torch.distributed._functional_collectives")
    unwraps = any(name.startswith("act_input") for name in ViewAndMutationMeta.__annotations__)
    with ExitStack() as stack:
        for x in example_inputs if module and unwraps else ():
            is_async = module and isinstance(x, module.AsyncCollectiveTensor)
            if is_async and x.requires_grad and not x.elem.requires_grad:
                x.trigger_wait()
                stack.callback(x.elem.requires_grad_, False)
                x.elem.requires_grad_()
        yield

"""DTensors and the results of collectives. Importing them is slow, so that is left to the user."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def is_dtensor(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_group_or_mesh(example: Any) -> bool:
    """Newer versions make these inputs of an ATen graph."""
    return type(getattr(example, "real_obj", example)).__name__ in ("DeviceMesh", "ProcessGroup")


def local_of(dtensor: Any) -> torch.Tensor:
    return dtensor._local_tensor


def placements_in(subclass_meta: Any) -> tuple[Any, ...] | None:
    """From AOTAutograd's recipe for a DTensor. None for that of a plain tensor."""
    if not hasattr(subclass_meta, "attrs"):
        return None
    first = subclass_meta.meta[0] if isinstance(subclass_meta.meta, tuple) else ()
    return getattr(first, "placements", first)


@contextmanager
def gradients_reaching_async_inputs(example_inputs: Sequence[Any]) -> Iterator[None]:
    """Newer versions of AOTAutograd trace the tensor inside an `AsyncCollectiveTensor`.

    That one requires no gradient though its wrapper does, and the gradient would silently be lost.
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

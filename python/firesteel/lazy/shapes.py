"""The layouts of an op's results, from those of its operands."""

from typing import Any, NamedTuple

import torch

from .._compat.tensors import dispatch
from .._compat.tensors.examples import storage_of
from ..pytree import tree_leaves, tree_map
from .errors import Rejected, Unrecordable
from .layout import LazyLayout, layout_of

# Those of a call, with tensors or with a layout in the place of each.
Args = tuple[object, ...]
Kwargs = dict[str, object]


class Results(NamedTuple):
    """What is known of a call's results before it runs."""

    # A layout for each tensor, and anything else as it is.
    values: tuple[Any, ...]
    # What holds them, or None if the op has one result.
    container: type | None
    # Whether they share the memory of the first operand.
    are_views: bool


def infer(op: dispatch.OpOverload, args: Args, kwargs: Kwargs) -> Results:
    """Run the op on fake tensors, which follow the device's strides where meta tensors do not."""
    with dispatch.pristine_state(), dispatch.quiet_fake_errors():
        mode = dispatch.FakeTensorMode(allow_fallback_kernels=False)

        def fake(value: object) -> object:
            if not isinstance(value, LazyLayout):
                return value
            return dispatch.FakeTensor(mode, on_meta(value), value.device)

        args, kwargs = tree_map(fake, (args, kwargs))
        try:
            with mode:
                returned = op(*args, **kwargs)
        except dispatch.DEPENDS_ON_DATA:
            raise Unrecordable("its shape depends on data") from None
        except Exception:
            raise Rejected("its shape could not be inferred") from None
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        return _results(returned, [storage_of(operand) for operand in operands])


def on_meta(layout: LazyLayout) -> torch.Tensor:
    if layout.is_dense:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
    return layout.over(torch.UntypedStorage(layout.end * layout.dtype.itemsize, device="meta"))


def _results(returned: object, storages: list[int | None]) -> Results:
    container = list if isinstance(returned, list) else tuple
    values = returned if isinstance(returned, list | tuple) else (returned,)
    tensors = [value for value in tree_leaves(list(values)) if isinstance(value, torch.Tensor)]
    is_flat = all(isinstance(value, torch.Tensor | int | None) for value in values)
    if not (tensors and is_flat and all(map(can_be_lazy, tensors))):
        raise Unrecordable("its result is not a strided tensor")
    layouts = [layout_of(tensor) for tensor in tensors]
    owners = [storage_of(tensor) for tensor in tensors]
    are_views = set(owners) == set(storages[:1])
    are_fresh = not set(owners) & set(storages) and all(layout.is_dense for layout in layouts)
    if not (are_views or are_fresh) or any(x.is_conj or x.is_neg for x in layouts):
        raise Unrecordable("its result is neither a view nor dense")
    found = iter(layouts)
    return Results(
        tuple(next(found) if isinstance(value, torch.Tensor) else value for value in values),
        container if values is returned else None,
        are_views,
    )


def can_be_lazy(tensor: torch.Tensor) -> bool:
    is_odd = tensor.is_nested or tensor.is_quantized or tensor.device.type == "meta"
    return tensor.layout is torch.strided and not is_odd

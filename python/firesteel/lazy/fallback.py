"""Running a call eagerly on the values of its lazy operands."""

import torch

from .._compat.ops.operators import operator_name, schema_of
from .._compat.tensors import dispatch
from .._compat.tensors.examples import storage_of
from ..pytree import tree_leaves, tree_map
from .layout import layout_of
from .memory import Alias, copied, data_of, owning, real
from .shapes import Args, Kwargs, can_be_lazy
from .state import counts, lock
from .tensor import LazyTensor, rebind, wrap, wrap_view

_PACK = torch.ops.aten._pack_padded_sequence.default


def rehearse(op: dispatch.OpOverload, args: Args, kwargs: Kwargs) -> None:
    """Call the op on zeros of these shapes, to raise what eager raises. Nothing pending runs."""

    def stand_in(value: object) -> object:
        if isinstance(value, LazyTensor):
            return value._alias.layout.zeros()
        return value.clone() if isinstance(value, torch.Tensor) else value

    if torch.Tag.nondeterministic_seeded not in op.tags:
        args, kwargs = tree_map(stand_in, (args, kwargs))
        op(*args, **kwargs)


def fall_back(op: dispatch.OpOverload, args: Args, kwargs: Kwargs, reason: str) -> object:
    written = _written(op, args, kwargs)
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    with lock:
        counts.fallbacks[operator_name(op)] += 1
        counts.fallback_reasons[operator_name(op)] = reason
        # Pending reads, and other storages, may share the old contents.
        for cell in dict.fromkeys(tensor._alias.cell for tensor in written):
            if cell.home is None:
                cell.contents = data_of(cell).clone()
            cell.snapshot = None
        reals = {id(x): real(x._alias) for x in given if isinstance(x, LazyTensor)}
    args, kwargs = tree_map(lambda value: reals.get(id(value), value), (args, kwargs))
    with dispatch.resolving_bits():
        returned = op(*args, **kwargs)
    adopted = tree_map(_Adopter(given, reals, written).adopt, returned)
    # Recurrent ops read the memory of a packed sequence's batch sizes without any dispatch.
    return (adopted[0], returned[1]) if op is _PACK else adopted


def _written(op: dispatch.OpOverload, args: Args, kwargs: Kwargs) -> list[LazyTensor]:
    named = dict(zip((argument.name for argument in schema_of(op).arguments), args)) | kwargs
    values = [named.get(name) for name in dispatch.written_arguments(op)]
    return [x for x in tree_leaves(values) if isinstance(x, LazyTensor)]


class _Adopter:
    """Makes an eager call's results lazy, sharing memory as they do."""

    def __init__(
        self, given: list[torch.Tensor], reals: dict[int, torch.Tensor], written: list[LazyTensor]
    ) -> None:
        lazy = [x for x in given if isinstance(x, LazyTensor)]
        self._owners = {storage_of(data_of(x._alias.cell)): x for x in lazy}
        self._plain = {storage_of(x) for x in given if not isinstance(x, LazyTensor)}
        self._written = {id(reals[id(x)]): x for x in written}
        for tensor in written:
            self._follow(tensor, reals[id(tensor)])

    def _follow(self, tensor: LazyTensor, now: torch.Tensor) -> None:
        """Rebind a tensor that the op may have resized, or pointed at another storage."""
        owner, layout = self._owners.get(storage_of(now)), layout_of(now)
        if owner is None:
            rebind(tensor, copied(now, keep_gaps=True))
            return
        cell = owner._alias.cell
        if layout.end * layout.dtype.itemsize > cell.layout.end * cell.layout.dtype.itemsize:
            grown = owning(now).cell
            if grown.layout.dtype is not cell.layout.dtype:
                size = now.untyped_storage().nbytes() // cell.layout.dtype.itemsize
                grown.layout = cell.layout.restrided((size,), (1,), 0)
            cell.layout, cell.contents = grown.layout, grown.layout.over(now.untyped_storage())
        rebind(tensor, Alias(cell, layout))

    def adopt(self, value: object) -> object:
        if id(value) in self._written:
            return self._written[id(value)]
        if type(value) is not torch.Tensor or not can_be_lazy(value):
            return value
        storage = storage_of(value)
        if (owner := self._owners.get(storage)) is not None:
            return wrap_view(Alias(owner._alias.cell, layout_of(value)), owner)
        if storage in self._plain:
            return value
        self._owners[storage] = made = wrap(owning(value))
        return made

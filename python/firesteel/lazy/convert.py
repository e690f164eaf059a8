"""Making tensors and modules lazy, and plain again."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar, cast, overload

import torch
from torch import nn

from .._compat.tensors.autograd_nodes import swap_keeping_hooks
from .._compat.tensors.dispatch import apply_to_tensors, mark_as_parameter
from .._compat.tensors.examples import storage_of
from .layout import layout_of
from .memory import Alias, copied, data_of, owning, real
from .run import hold
from .shapes import can_be_lazy
from .tensor import LazyTensor, wrap
from .trace import Cell

_Module = TypeVar("_Module", bound=nn.Module)


@overload
def to_lazy(value: torch.Tensor) -> torch.Tensor: ...
@overload
def to_lazy(value: _Module) -> _Module: ...
def to_lazy(value: torch.Tensor | nn.Module) -> torch.Tensor | nn.Module:
    """Make a lazy copy of a tensor, or make a module's parameters and buffers lazy in place.

    A leaf gives a new leaf. Gradients flow back through the copy of any other tensor.
    """
    if isinstance(value, nn.Module):
        return _convert(value, False, lazy_copies)
    _require_tensor(value, "to_lazy")
    if isinstance(value, LazyTensor):
        return value
    result = lazy_copies([value])[0] if value.is_leaf else _ToLazy.apply(value)
    hold(result)
    return result


@overload
def materialize(value: torch.Tensor) -> torch.Tensor: ...
@overload
def materialize(value: _Module) -> _Module: ...
def materialize(value: torch.Tensor | nn.Module) -> torch.Tensor | nn.Module:
    """Make a plain, detached copy of a lazy tensor, or give a module plain tensors again."""
    if isinstance(value, nn.Module):
        return _convert(value, True, _plain_copies)
    _require_tensor(value, "materialize")
    return real(value._alias).clone() if isinstance(value, LazyTensor) else value


def _require_tensor(value: object, function: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{function} takes a tensor or a module, not a {type(value).__name__}.")


class _ToLazy(torch.autograd.Function):
    @staticmethod
    def forward(context: object, tensor: torch.Tensor) -> torch.Tensor:
        return lazy_copies([tensor.detach()])[0]

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> torch.Tensor:
        return materialize(gradient)


def lazy_copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy tensors to lazy leaves, which share memory with each other as the given ones do."""
    for tensor in tensors:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or not can_be_lazy(tensor):
            kind = f"{tensor.layout} {type(tensor).__name__} of {tensor.dtype} on {tensor.device}"
            raise TypeError(f"Only a plain strided tensor with values can be lazy, not a {kind}.")
    sharers = Counter(map(storage_of, tensors))
    cells: dict[int | None, Cell] = {}

    def alias_of(tensor: torch.Tensor) -> Alias:
        storage, layout = storage_of(tensor), layout_of(tensor)
        if sharers[storage] == 1:
            return copied(tensor, keep_gaps=True)
        if storage not in cells:
            cells[storage] = owning(layout.over(tensor.untyped_storage().clone())).cell
        return Alias(cells[storage], layout)

    return [wrap(alias_of(tensor)).requires_grad_(tensor.requires_grad) for tensor in tensors]


def _plain_copies(given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tensors = cast(Sequence[LazyTensor], given)
    cells = dict.fromkeys(tensor._alias.cell for tensor in tensors)
    storages = {cell: data_of(cell).untyped_storage().clone() for cell in cells}
    return [
        x._alias.layout.over(storages[x._alias.cell]).requires_grad_(x.requires_grad)
        for x in tensors
    ]


def _convert(
    module: nn.Module, lazy_now: bool, copy: Callable[[list[torch.Tensor]], list[torch.Tensor]]
) -> nn.Module:
    """Swap a module's tensors with their copies.

    Each stays the same object, so ties hold and an optimizer keeps its parameters.
    """
    tensors = {id(x): x for x in (*module.parameters(), *module.buffers())}.values()
    chosen = [x for x in tensors if isinstance(x, LazyTensor) == lazy_now]
    copies = dict(zip(map(id, chosen), copy(chosen)))

    def swap(old: torch.Tensor) -> torch.Tensor:
        if (new := copies.pop(id(old), None)) is None:
            return old
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad) if lazy_now else new
            mark_as_parameter(new)
        vars(new).update({name: x for name, x in vars(old).items() if name != "_alias"})
        gradient = old.grad if old.is_leaf else None
        swap_keeping_hooks(old, new)
        if gradient is not None:
            old.grad = materialize(gradient) if lazy_now else to_lazy(gradient)
        return old

    apply_to_tensors(module, swap)
    return module

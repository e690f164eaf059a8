"""The tensor subclass, and the methods of it that never reach the dispatcher."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch

from .._compat.tensors import dispatch
from .lending import lend, lend_address
from .memory import Alias, copied, frozen_data_of, real
from .shapes import Args, Kwargs
from .trace import Cell

if TYPE_CHECKING:
    import numpy as np

# For C++ code, which would otherwise follow a null pointer.
_HAS_NO_MEMORY = "This reads a lazy tensor's memory. Call firesteel.lazy.materialize on it first."


class LazyTensor(torch.Tensor):
    """A tensor that has sizes, strides, a dtype and a device, and gets its values when read."""

    _alias: Alias
    __torch_function__ = dispatch.no_torch_function
    # `__torch_dispatch__` is set by the module that routes calls, which imports this one.

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return f"lazy({real(self._alias).requires_grad_(self.requires_grad)!r})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def tolist(self) -> Any:
        return real(self._alias).tolist()

    def numpy(self, *, force: bool = False) -> "np.ndarray":
        return _lent(self).numpy(force=force)

    def __dlpack__(self, **options: Any) -> object:
        return _lent(self).__dlpack__(**options)

    def apply_(self, function: Callable[[float], float]) -> "LazyTensor":
        _lent(self).apply_(function)
        return self

    def data_ptr(self) -> int:
        return lend_address(self._alias).data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return lend_address(self._alias).untyped_storage()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """Pickle it as a plain tensor, so that a checkpoint loads without firesteel."""
        plain = _lent(self)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only a leaf of the autograd graph can be deep-copied.")
        cell = self._alias.cell
        if id(cell) not in memo:
            memo[id(cell)] = Cell(cell.layout, frozen_data_of(cell))
        made = wrap(Alias(memo[id(cell)], self._alias.layout)).requires_grad_(self.requires_grad)
        made.grad = copy.deepcopy(self.grad, memo)
        for name in vars(self).keys() - {"_alias"}:
            setattr(made, name, copy.deepcopy(vars(self)[name], memo))
        return made

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        is_lazy = isinstance(tensor, LazyTensor)
        rebind(self, tensor._alias if is_lazy else copied(tensor, keep_gaps=True))  # type: ignore[attr-defined]


class LazyIntegers(LazyTensor):
    """A vector of int64 on the CPU, whose memory some functions read without any dispatch."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func is torch.tensor_split or func is torch.Tensor.tensor_split:
            args = (*args[:1], *map(_readable, args[1:]))
            kwargs = {k: x if k == "input" else _readable(x) for k, x in (kwargs or {}).items()}
        return dispatch.no_torch_function(func, types, args, kwargs or {})


def _readable(value: object) -> object:
    return real(value._alias) if type(value) is LazyIntegers else value


def _lent(tensor: LazyTensor) -> torch.Tensor:
    return lend(tensor._alias).requires_grad_(tensor.requires_grad)


def wrap(alias: Alias) -> LazyTensor:
    at = alias.layout
    kind = LazyIntegers if at.may_hold_sizes else LazyTensor
    tensor = dispatch.make_wrapper(kind, *at.wrapper_arguments)
    dispatch.forbid_raw_access(dispatch.storage_address(tensor), _HAS_NO_MEMORY)
    tensor._alias = alias
    if alias.is_reinterpreted:
        at.with_bits(tensor)
    return tensor


def wrap_view(alias: Alias, base: torch.Tensor) -> LazyTensor:
    """Wrap a view, which in any mode is an inference tensor just if its base is."""
    is_inference = base.is_inference()
    if is_inference == torch.is_inference_mode_enabled():
        return wrap(alias)
    with torch.inference_mode(is_inference):
        return wrap(alias)


def rebind(tensor: LazyTensor, alias: Alias) -> None:
    if alias.layout is not tensor._alias.layout:
        dispatch.take_metadata(tensor, wrap_view(alias, tensor))
    tensor._alias = alias

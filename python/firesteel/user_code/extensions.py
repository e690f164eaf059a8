"""What users have added to the compiler."""

import itertools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

if TYPE_CHECKING:
    from torch.fx import GraphModule

_Function = TypeVar("_Function", bound=Callable[..., object])

# By serial number, in order of registration: what each function is for, and the function.
_additions: dict[int, tuple[Hashable, Callable[..., object]]] = {}
_serials = itertools.count()


class Registration:
    """An addition, which lasts until `remove()` or the end of a `with` block."""

    def __init__(self, purpose: Hashable, function: Callable[..., object]) -> None:
        self._serial = next(_serials)
        _additions[self._serial] = purpose, function

    def remove(self) -> None:
        _additions.pop(self._serial, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register_pass(function: Callable[["GraphModule", Any], object]) -> Registration:
    """Call `function(gm, analysis)` on every ATen graph compiled from now on, to edit it in place.

    Code that is already compiled stays as it is until `torch.compiler.reset()`.
    """
    if not callable(function):
        raise TypeError(f"register_pass takes a function of (gm, analysis), not {function!r}.")
    return Registration("pass", function)


@overload
def register_lowering(op: object) -> Callable[[_Function], _Function]: ...
@overload
def register_lowering(op: object, function: Callable[..., object]) -> Registration: ...
def register_lowering(
    op: object, function: Callable[..., object] | None = None
) -> Registration | Callable[[_Function], _Function]:
    """Compile an operator, one overload or a whole packet, as `function` of its arguments.

    The function is written with torch ops, which fuse with their neighbours. Without `function`
    this is a decorator; with it, it returns the `Registration`.
    """
    from .._compat.ops.operators import operator_path

    path = operator_path(op)
    if path is None:
        raise TypeError(f"register_lowering takes an operator from torch.ops, not {op!r}.")
    if function is not None:
        return Registration(("lowering", *path), function)

    def register(function: _Function) -> _Function:
        Registration(("lowering", *path), function)
        return function

    return register


def registered(purpose: Hashable) -> list[Callable[..., object]]:
    """List the functions added for a purpose, oldest first."""
    return [function for known, function in list(_additions.values()) if known == purpose]


def lowerings_of(path: tuple[str, ...]) -> list[Callable[..., object]]:
    """List those of an operator's packet, then those of the overload itself."""
    return [f for key in dict.fromkeys([path[:2], path]) for f in registered(("lowering", *key))]


def of_shipped_ops() -> list[tuple[Hashable, Callable[..., object]]]:
    """List the additions that bear on any block. A custom op's lowering counts with that op."""
    return [entry for entry in list(_additions.values()) if not _lowers_a_custom_op(entry[0])]


def serials() -> tuple[int, ...]:
    """Identify the additions within this process. Each addition or removal changes the result."""
    return tuple(_additions)


def _lowers_a_custom_op(purpose: Hashable) -> bool:
    from .._compat.ops.registrations import is_shipped

    match purpose:
        case ("lowering", str(namespace), str(name), *_) if namespace != "higher_order":
            return not is_shipped(namespace, name)
    return False

"""Constants, ops and tensors as text that is equal only for things that behave the same."""

import dataclasses
import enum
import functools
import struct
import sys
import types
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node

from .._compat.dynamo import nodes
from .._compat.ops.definitions import is_triton_kernel, kernel_home
from .._compat.ops.registrations import is_shipped
from .._compat.tensors import symbols
from .._compat.tensors.examples import plain_tensors
from ..user_code.code_hash import code_hash
from ..user_code.witness import Undescribable, Witness

# Marks what is known only by its address. `repr` escapes it, so no user's string holds it.
LOCAL = "\0"

_MAX_DEPTH = 16
_MAX_CONSTANT_ELEMENTS = 1 << 16
_PINNED_PACKAGES = frozenset({"torch", "firesteel", "operator", "_operator", "math", "builtins"})
# A custom op's shape rule and derivative may change while its name stays, so those are hashed.
_PINNED_NAMESPACES = frozenset(
    {
        "_c10d_functional",
        "_c10d_functional_autograd",
        "_dtensor",
        "aten",
        "c10d_functional",
        "inductor",
        "mkldnn",
        "prims",
        "profiler",
        "quantized",
        "quantized_decomposed",
    }
)
_BY_REPR = frozenset(
    {bool, bytes, str, range, type(None), type(...)}
    | {torch.device, torch.dtype, torch.layout, torch.memory_format}
)
_NAMED = (type, types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


class Describer:
    """Numbers symbols in order of appearance, so that texts are equal up to renaming."""

    def __init__(self, users_names: "UsersNames | None" = None) -> None:
        self.symbols: dict[symbols.Expr, str] = {}
        self._users_names = users_names or UsersNames()

    def __call__(self, value: Any, depth: int = 0) -> str:
        kind = type(value)
        if kind in _BY_REPR:
            return repr(value)
        if kind is int:
            return repr(value) if value.bit_length() < 128 else hex(value)
        if kind is Node:
            return "_"
        if kind is float:
            return repr(value) if value == value else f"nan{struct.pack('>d', value).hex()}"
        if isinstance(value, torch.Tensor):
            return local(value)
        if kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
            expression = symbols.expression_of(value)
            return local(value) if expression is None else self._expression(expression, value)
        if depth > _MAX_DEPTH:
            return local(value)
        parts = _parts(value)
        if parts is None:
            return _name(value) or self._users_names.of(value)
        listed = ", ".join([self(part, depth + 1) for part in parts])
        if kind is tuple:
            return f"({listed},)" if len(parts) == 1 else f"({listed})"
        return f"{_name(kind) or self._users_names.of(kind)}({listed})"

    def example(self, value: Any) -> str:
        """An input of a graph. A tensor is described by all but its contents."""
        if not isinstance(value, torch.Tensor):
            return self(value)
        if type(value) is nodes.PlainExample:
            return self._tensor(value)
        return " in ".join([self._wrapper(part) for part in plain_tensors(value)])

    def _wrapper(self, tensor: Any) -> str:
        if not hasattr(tensor, "__tensor_flatten__"):
            is_plain = type(tensor) in (nodes.PlainExample, torch.Tensor, torch.nn.Parameter)
            return self._tensor(tensor) if is_plain else local(tensor)
        names, context = tensor.__tensor_flatten__()
        others = [x for name in names if not isinstance(x := getattr(tensor, name), torch.Tensor)]
        outer = self((type(tensor), names, context, others))
        return f"{outer} {self._tensor(tensor, has_strides=not tensor.is_nested)}"

    def _tensor(self, tensor: torch.Tensor, has_strides: bool = True) -> str:
        if has_strides and (tensor.layout != torch.strided or tensor.is_nested):
            return local(tensor)
        layout = (tensor.stride(), tensor.storage_offset()) if has_strides else ()
        geometry = (tuple(tensor.shape), *layout)
        is_static = has_strides and not nodes.has_symbolic_sizes(tensor)
        return (
            f"{tensor.dtype} {tensor.device} {geometry if is_static else self(geometry)}"
            f"{' requires_grad' * tensor.requires_grad}"
            f"{' conj' * tensor.is_conj()}{' neg' * tensor.is_neg()}"
        )

    def _expression(self, expression: Any, scalar: Any) -> str:
        if expression.is_Symbol:
            if expression in self.symbols:
                return self.symbols[expression]
            self.symbols[expression] = name = f"${len(self.symbols)}"
            return f"{name}:{symbols.range_text(scalar, expression)}"
        if expression.is_Integer:
            return str(expression.p)
        if not expression.args:
            return repr(float(expression)) if expression.is_Float else str(expression)
        parts = [self._expression(part, scalar) for part in expression.args]
        # Sympy orders these by the symbols' own names.
        if expression.is_Add or expression.is_Mul or type(expression).__name__ in ("Max", "Min"):
            parts.sort()
        return f"{type(expression).__name__}({', '.join(parts)})"


class UsersNames:
    """Names a custom op, a Triton kernel or a class of the user's by a hash of its code."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, object]] = {}

    def of(self, value: object) -> str:
        if id(value) not in self._known:
            self._known[id(value)] = _hashed_name(value) or local(value), value
        return self._known[id(value)][0]


def _hashed_name(value: object) -> str | None:
    if is_triton_kernel(value) and (home := kernel_home(value)):
        return (found := code_hash(value, names_ops=True)) and f"{home} {found}"
    if isinstance(value, nodes.Operator | nodes.OperatorPacket):
        return code_hash(value, names_ops=True)
    # An entry refers to a class by its name.
    if isinstance(value, type) and "<locals>" not in value.__qualname__:
        with suppress(Undescribable):
            return (found := code_hash(value, names_ops=True)) and found + Witness().of_class(value)
    return None


def local(value: Any) -> str:
    """Good only while `value` lives, which is as long as the graph that holds it."""
    return f"{LOCAL}{getattr(value, '__name__', type(value).__name__)!r}@{id(value):x}"


def constant_text(tensor: torch.Tensor) -> str:
    """A tensor that a graph holds, with its contents."""
    if (
        type(tensor) is not torch.Tensor
        or tensor.requires_grad
        or tensor.is_meta
        or tensor.is_quantized
        or tensor.layout != torch.strided
        or tensor.numel() > _MAX_CONSTANT_ELEMENTS
    ):
        return local(tensor)
    return f"{Describer().example(tensor)} {tensor.tolist()}"


def _parts(value: Any) -> Any:
    """What a composite value is made of, or None."""
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if type(value) is complex:
        return value.real, value.imag
    if type(value) is functools.partial:
        return value.func, value.args, value.keywords
    if isinstance(value, enum.Enum):
        return (value.name,)
    if isinstance(value, types.FunctionType):
        # Dynamo wraps some of torch's calls in a new closure each time.
        if not _is_pinned(value.__globals__.get("__name__")) or _name(value):
            return None
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__module__, code.co_qualname, code.co_firstlineno, cells, value.__defaults__
    if (parts := nodes.defining_parts(value)) is not None:
        return parts
    if dataclasses.is_dataclass(type(value)) and _is_pinned_or_plain(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def _name(value: Any) -> str | None:
    """A name that means the same in every process with these versions of Python and torch."""
    if isinstance(value, (nodes.Operator, nodes.OperatorPacket)):
        namespace, name = nodes.qualified_name(value)
        is_pinned = namespace in _PINNED_NAMESPACES and is_shipped(namespace, name)
        return str(value) if is_pinned else None
    if isinstance(value, nodes.HigherOrderOperator):
        return f"higher_order.{value.name()}" if value.name() in nodes.SELF_CONTAINED_OPS else None
    if value is functools.partial:
        return "partial"
    if isinstance(value, types.FunctionType):
        module = sys.modules.get(value.__module__)
        is_exported = getattr(module, value.__name__, None) is value
        if is_exported and _is_pinned(value.__globals__.get("__name__")):
            return f"{value.__module__}.{value.__name__}"
    elif isinstance(value, _NAMED):
        home = getattr(value, "__objclass__", value).__module__
        if _is_pinned(home):
            return f"{home}.{value.__qualname__}"
    return None


def _is_pinned_or_plain(value: Any) -> bool:
    """Whether a dataclass is torch's, or holds its fields and nothing else."""
    fields = {field.name for field in dataclasses.fields(value)}
    return _is_pinned(type(value).__module__) or fields.issuperset(getattr(value, "__dict__", ()))


def _is_pinned(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _PINNED_PACKAGES


def is_torch_function(target: Any) -> bool:
    """Whether what it does to its arguments can be told from its name."""
    return _name(target) is not None

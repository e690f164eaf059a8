"""From example arguments and `dynamic_shapes` to an interface, and back to examples of any size."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim

from .._compat.dynamo.whole_frame import dynamic_int, mark_dynamic
from .binding import is_plain
from .contents import Interface, SizeRange, TensorInput, Varying
from .structure import is_constant, plain_parts

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Declared(NamedTuple):
    """A size as the user declared it."""

    rule: Varying
    low: int | None
    high: int | None
    # "named" is to hold over its whole range, and "dynamic" somewhere; "auto" may turn out fixed.
    kind: str


class ByArgument(NamedTuple):
    """Dynamic shapes that are laid out as the arguments are."""

    args: Sequence[object]
    kwargs: Mapping[str, object]


class FreshArguments(NamedTuple):
    """Fresh arguments to trace with."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    tensors: list[Tensor]  # In the interface's order.
    # By the `id` of a tensor or an integer: what each of its sizes is, or what it is.
    rules: dict[int, Sequence[int | Varying]]


class Examples:
    def __init__(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        dynamic_shapes: object,
    ) -> None:
        self.sizes: dict[str, int] = {}  # Of each named size, its value in the example.
        self.kinds: dict[str, str] = {}
        self.integers: set[str] = set()  # The named sizes that are arguments themselves.
        self._ranges: dict[str, SizeRange] = {}
        self._count = len(args)
        signature = _signature(function)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"firesteel.save cannot call the model so: {error}.") from None
        positional = _positional_names(signature, len(args))
        self._given = {**dict(zip(positional, args)), **kwargs}
        shapes = _shapes_by_name(dynamic_shapes, bound, self._given)
        trees = {name: self._saved(name, x, shapes.get(name)) for name, x in self._given.items()}
        defaults = {x.name: x.default for x in signature.parameters.values()}
        defaults = {name: value for name, value in defaults.items() if is_constant(value)}
        self.interface = Interface(positional, trees, defaults, tuple(self._ranges.values()))

    def _saved(self, place: str, value: object, shape: Any) -> object:
        if isinstance(value, Tensor):
            return self._saved_tensor(place, value, shape)
        if type(value) is int and shape is not None:
            rule = self._rule(place, value, shape, smallest=0)
            self.integers |= {rule.name} if isinstance(rule, Varying) else set()
            return rule
        parts = plain_parts(value)
        if parts is None and not is_constant(value):
            raise TypeError(
                f"firesteel.save cannot take {place}, a {type(value).__name__}. Arguments are "
                "tensors, numbers, strings and None, in tuples, lists, dicts and dataclasses."
            )
        if parts is None:
            if shape is not None:
                raise ValueError(f"dynamic_shapes has an entry for {place}, which has no sizes.")
            return value
        keys = list(parts) if isinstance(parts, dict) else list(range(len(parts)))
        if not all(map(is_constant, keys)):
            raise TypeError(f"firesteel.save needs the keys of {place} to be strings or numbers.")
        shapes = _by_key(place, shape, keys)
        values = parts.values() if isinstance(parts, dict) else parts
        saved = [self._saved(f"{place}[{k!r}]", x, shapes.get(k)) for k, x in zip(keys, values)]
        return dict(zip(keys, saved)) if isinstance(parts, dict) else type(parts)(saved)

    def _saved_tensor(self, place: str, tensor: Tensor, shape: object) -> TensorInput:
        if not is_plain(tensor) or tensor.device.type not in ("cpu", "cuda"):
            raise TypeError(f"firesteel.save needs {place} to be a dense CPU or CUDA tensor.")
        dims = list(range(tensor.dim()))
        if isinstance(shape, dict):
            shape = {dims[d] if d in range(-len(dims), 0) else d: x for d, x in shape.items()}
        shapes = _by_key(place, shape, dims)
        sizes = [
            self._rule(f"{place}.size({d})", n, shapes.get(d), min(n, 1))
            for d, n in enumerate(tensor.shape)
        ]
        is_turned = len(dims) == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        order = (0, 2, 3, 1) if is_turned and not tensor.is_contiguous() else tuple(dims)
        return TensorInput(tensor.dtype, tensor.device.type, tuple(sizes), order)

    def _rule(self, place: str, size: int, shape: object, smallest: int) -> int | Varying:
        declared = _declared(place, size, shape)
        if declared is None:
            return size
        rule, low, high, kind = declared
        value, rest = divmod(size - rule.offset, rule.scale)
        if rest or self.sizes.setdefault(rule.name, value) != value:
            known = "" if rest else f", and {rule.name} is {self.sizes[rule.name]} elsewhere"
            raise ValueError(
                f"dynamic_shapes says that {place} is {rule}, but it is {size}{known}."
            )
        old = self._ranges.get(rule.name) or SizeRange(rule.name, 0, None)
        low = max(old.low, low or 0, -((rule.offset - smallest) // rule.scale))
        high = min((end for end in (old.high, high) if end is not None), default=None)
        self._ranges[rule.name], self.kinds[rule.name] = SizeRange(rule.name, low, high), kind
        if value not in self._ranges[rule.name]:
            raise ValueError(
                f"{place} makes {rule.name} {value}, but it has to be {self._ranges[rule.name]}."
            )
        return rule

    def instance(self, sizes: Mapping[str, int]) -> FreshArguments:
        """Makes arguments with these named sizes. Tracing looks at no tensor's elements."""
        tensors: list[Tensor] = []
        rules: dict[int, Sequence[int | Varying]] = {}
        fixed = {x.name for x in self.interface.ranges if x.low == x.high}

        def varies(rule: int | Varying) -> bool:
            return isinstance(rule, Varying) and rule.name not in fixed and rule.at(sizes) > 1

        def made(value: Any, saved: Any) -> object:
            if isinstance(saved, TensorInput):
                shape = tuple(x if isinstance(x, int) else x.at(sizes) for x in saved.sizes)
                tensor = torch.empty_strided(
                    shape, saved.strides_for(shape), dtype=saved.dtype, device=value.device
                )
                mark_dynamic(tensor, [dim for dim, x in enumerate(saved.sizes) if varies(x)])
                tensors.append(tensor)
                rules[id(tensor)] = saved.sizes
                return tensor
            if isinstance(saved, Varying):
                if not varies(saved):
                    return saved.at(sizes)
                number = dynamic_int(saved.at(sizes))
                rules[id(number)] = [saved]
                return number
            parts = plain_parts(value)
            if isinstance(parts, dict):
                return _with_fields(value, {key: made(parts[key], saved[key]) for key in parts})
            if parts is None:
                return value
            items = [*map(made, parts, saved)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)

        given = [(name, made(x, self.interface.arguments[name])) for name, x in self._given.items()]
        args = tuple(value for _, value in given[: self._count])
        return FreshArguments(args, dict(given[self._count :]), tensors, rules)


def _with_fields(original: object, fields: dict[Any, object]) -> object:
    result = copy.copy(original)
    for key, value in fields.items():
        if isinstance(result, MutableMapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def _signature(function: Callable[..., object]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # A built-in function.
        return inspect.signature(lambda *args, **kwargs: None)


def _positional_names(signature: inspect.Signature, count: int) -> tuple[str, ...]:
    parameters = signature.parameters.values()
    names = [x.name for x in parameters if x.kind in _POSITIONAL]
    rest = next((x.name for x in parameters if x.kind is x.VAR_POSITIONAL), "")
    return *names, *[f"{rest}[{at}]" for at in range(count - len(names))]


def _shapes_by_name(
    shapes: Any, bound: inspect.BoundArguments, given: Mapping[str, object]
) -> dict[object, object]:
    """Spreads out the entries for `*args` and `**kwargs`, where those have one each."""
    if shapes is None:
        return {}
    if isinstance(shapes, ByArgument):
        return dict(zip(given, [*shapes.args, *shapes.kwargs.values()]))
    kinds = {name: bound.signature.parameters[name].kind for name in bound.arguments}
    if isinstance(shapes, tuple | list):
        names = given if len(shapes) == len(given) != len(kinds) else kinds
        shapes = _by_key("the arguments", shapes, list(names))
    if not isinstance(shapes, dict):
        raise TypeError(f"dynamic_shapes is a dict, a tuple or a list, not {shapes!r}.")
    found: dict[object, object] = {}
    for name, shape in shapes.items():
        if kinds.get(name) is inspect.Parameter.VAR_POSITIONAL:
            spread = _by_key(name, shape, list(range(len(bound.arguments[name]))))
            found |= {f"{name}[{at}]": each for at, each in spread.items()}
        elif kinds.get(name) is inspect.Parameter.VAR_KEYWORD and name not in given:
            found |= _by_key(name, shape, list(bound.arguments[name]))
        else:
            found[name] = shape
    return _by_key("the arguments", found, list(given))


def _by_key(place: str, shapes: object, keys: Sequence[object]) -> dict[object, object]:
    """Pairs a part of `dynamic_shapes` with the keys, positions or dims that it describes."""
    parts = None if isinstance(shapes, Declared) or _is_hint(shapes) else plain_parts(shapes)
    if shapes is None:
        return {}
    if isinstance(parts, dict) and all(key in keys for key in parts):
        return parts
    if isinstance(parts, tuple | list) and len(parts) == len(keys):
        return dict(zip(keys, parts))
    raise ValueError(f"dynamic_shapes has {shapes!r} for {place}, whose parts are {list(keys)}.")


def _is_hint(shape: object) -> bool:
    return dataclasses.is_dataclass(shape) and type(shape) is type(Dim.AUTO)


def _declared(place: str, size: int, shape: Any) -> Declared | None:
    """Reads what `dynamic_shapes` says of one size. None if it is fixed."""
    if shape is None or isinstance(shape, Declared):
        return shape
    if type(shape) is int or (isinstance(shape, Dim) and hasattr(shape, "value")):
        if getattr(shape, "value", shape) != size:
            raise ValueError(f"dynamic_shapes says that {place} is {shape}, but it is {size}.")
        return None
    if _is_hint(shape):
        kind = shape.type.name.lower()
        is_fixed = kind == "static" or (kind == "auto" and size < 2)
        return None if is_fixed else Declared(Varying(place), shape.min, shape.max, kind)
    if not isinstance(shape, Dim):
        raise TypeError(f"dynamic_shapes has {shape!r} for {place}, and not a torch.export.Dim.")
    root, function = getattr(shape, "root", shape), getattr(shape, "fn", lambda x: x)
    rule = Varying(root.__name__, int(function(1) - function(0)), int(function(0)))
    return Declared(rule, root.min, root.max if type(root.max) is int else None, "named")

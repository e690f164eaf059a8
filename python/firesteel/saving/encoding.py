"""Programs and a file's contents as JSON. `_RECORDS` is the format: no row of it may change.

An array is a tuple. Any other value that JSON lacks is `{"kind": [field, ...]}`.
"""

import base64
import builtins
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from ..runtime import actions
from ..runtime.cpu import CpuKernel, checksum_of
from ..runtime.expressions import FUNCTIONS, Apply, Variable
from ..runtime.program import OperatorName, Program, RoutineName, Step
from ..runtime.routines import ROUTINES
from . import contents
from .container import BadFile
from .gpu import GpuKernel, GpuVariant
from .packings import PACKINGS

Test = Callable[[Any], object]
Expected = TypeVar("Expected")


class Unsavable(Exception):
    """A value has no place in the format. The argument is that value."""


def _of(*kinds: type) -> Test:
    return lambda x: type(x) in kinds


def _each(test: Test) -> Test:
    return lambda x: type(x) is tuple and all(map(test, x))


def _named(test: Test) -> Test:
    return lambda x: type(x) is dict and all(type(k) is str and test(v) for k, v in x.items())


def _row(*tests: Test) -> Test:
    return lambda x: type(x) is tuple and len(x) == len(tests) and all(map(_passes, tests, x))


def _passes(test: Test, value: object) -> object:
    return test(value)


def _optional(test: Test) -> Test:
    return lambda x: x is None or test(x)


def _among(names: Iterable[str]) -> Test:
    return lambda x: type(x) is str and x in names


def _matching(pattern: str) -> Test:
    return lambda x: type(x) is str and re.fullmatch(pattern, x, re.ASCII)


def _anything(value: object) -> bool:
    return True


def _count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _results(value: object) -> object:
    return value is None or type(value) is str or _each(_results)(value)


def _error(name: object) -> bool:
    kind = getattr(builtins, name, None) if isinstance(name, str) else None
    return isinstance(kind, type) and issubclass(kind, Exception)


_text, _integer, _flag, _dtype = _of(str), _of(int), _of(bool), _of(torch.dtype)
_expression = _of(int, float, bool, Variable, Apply)
_texts, _counts, _sizes = _each(_text), _each(_count), _each(_expression)
_device_type = _among(("cpu", "cuda"))
# Python's arithmetic and comparisons, on integers and a kernel's parameters.
_arithmetic = _matching(r"[\w ()+\-*/%|<>=,]+")
_identifier = _matching(r"[A-Za-z_]\w*")


class _Record(NamedTuple):
    kind: type
    fields: Mapping[str, Test]  # In the file's order.
    build: Callable[..., object] | None = None  # By default, the class.


def _cpu_kernel(name: str, code: bytes, *rest: Any) -> CpuKernel:
    if any(place + 8 > len(code) for _, place in rest[0]):
        raise ValueError("an import lies outside the code")
    return CpuKernel(name, code, checksum_of(code), *rest)


def _program(*fields: Any) -> Program:
    inputs, actions, outputs, constants, steps = fields
    return Program(inputs, actions, outputs, constants, steps=steps)


def _tensor_input(*fields: Any) -> contents.TensorInput:
    tensor = contents.TensorInput(*fields)
    if sorted(tensor.order) != list(range(len(tensor.sizes))):
        raise ValueError("an order does not have each dim once")
    return tensor


def _record(kind: type, build: Callable[..., object] | None = None, /, **fields: Test) -> _Record:
    return _Record(kind, fields, build)


_ACTIONS = {
    "assign": _record(actions.Assign, name=_text, value=_expression),
    "allocate": _record(
        actions.NewTensor,
        name=_text,
        dtype=_dtype,
        device=_of(torch.device),
        sizes=_sizes,
        strides=_sizes,
        is_huge=_flag,
    ),
    "reuse": _record(
        actions.Handover, name=_text, old=_text, layout=_optional(_row(_sizes, _sizes))
    ),
    "launch": _record(actions.RunKernel, kernel=_text, tensors=_texts, numbers=_sizes),
    "call": _record(
        actions.Invoke,
        function=_of(Variable),
        args=_of(tuple),
        kwargs=_named(_anything),
        results=_results,
    ),
    "conform": _record(
        actions.Conform, name=_text, dtype=_dtype, sizes=_sizes, strides=_sizes, source=_text
    ),
    "require_memory": _record(actions.RequireMemory, names=_texts),
    "release": _record(actions.Drop, names=_texts),
}
_RECORDS = {
    **_ACTIONS,
    "variable": _record(Variable, name=_text),
    "apply": _record(Apply, function=_among(FUNCTIONS), operands=_sizes),
    "view": _record(
        actions.Strided, tensor=_text, sizes=_sizes, strides=_sizes, offset=_expression
    ),
    "operator": _record(OperatorName, path=_row(_identifier, _identifier, _identifier)),
    "routine": _record(RoutineName, name=_among(ROUTINES)),
    "weight": _record(contents.WeightNumber, number=_count),
    "cpu_kernel": _record(
        CpuKernel,
        _cpu_kernel,
        name=_text,
        code=_of(bytes),
        imports=_each(_row(_identifier, _count)),
        arity=_row(_count, _count, _count),
        parts=_optional(_count),
        failures=_each(_row(_error, _text)),
    ),
    "gpu_kernel": _record(
        GpuKernel,
        tensors=_each(_identifier),
        numbers=_each(_identifier),
        variants=_each(_of(GpuVariant)),
    ),
    "gpu_variant": _record(
        GpuVariant,
        condition=_arithmetic,
        programs=_arithmetic,
        types=_texts,
        cubin=_of(bytes),
        entry=_text,
        threads=_count,
        shared_bytes=_count,
        hidden_pointers=_count,
    ),
    "step": _record(Step, lambda name, at: Step(name, at, at, ()), name=_text, action=_count),
    "program": _record(
        Program,
        _program,
        inputs=_texts,
        actions=_each(_of(*[record.kind for record in _ACTIONS.values()])),
        outputs=_of(tuple),
        constants=_named(_anything),
        steps=_each(_of(Step)),
    ),
    "varying": _record(
        contents.Varying, name=_text, scale=lambda x: _count(x) and x, offset=_integer
    ),
    "range": _record(contents.SizeRange, name=_text, low=_integer, high=_optional(_integer)),
    "tensor": _record(
        contents.TensorInput,
        _tensor_input,
        dtype=_dtype,
        device_type=_device_type,
        sizes=_each(_of(int, contents.Varying)),
        order=_counts,
    ),
    "interface": _record(
        contents.Interface,
        positional=_texts,
        arguments=_named(_anything),
        defaults=_named(_anything),
        ranges=_each(_of(contents.SizeRange)),
    ),
    "stored": _record(
        contents.StoredWeight,
        blob=_text,
        dtype=_dtype,
        device_type=_device_type,
        sizes=_counts,
        strides=_counts,
        offset=_count,
    ),
    "derived": _record(
        contents.DerivedWeight, packing=_among(PACKINGS), source=_count, settings=_of(tuple)
    ),
    "case": _record(contents.Case, conditions=_sizes, program=_text, written=_counts),
    "build": _record(
        contents.Build,
        instruction_set=_text,
        gpu_capability=_optional(_count),
        cases=lambda x: x and _each(_of(contents.Case))(x),
    ),
    "model": _record(
        contents.Contents,
        versions=_named(_text),
        interface=_of(contents.Interface),
        results=_named(_text),
        weights=_each(_of(contents.StoredWeight, contents.DerivedWeight)),
        builds=_each(_of(contents.Build)),
        has_state=_flag,
        reads_key_order=_flag,
    ),
}
_TAGS = {record.kind: tag for tag, record in _RECORDS.items()}
_TORCH_NAMES = (torch.dtype, torch.layout, torch.memory_format)


def encode(value: Program | contents.Contents) -> bytes:
    return json.dumps(_encoded(value), separators=(",", ":"), allow_nan=False).encode()


def _encoded(value: object) -> object:
    if tag := _TAGS.get(type(value)):
        fields = _RECORDS[tag].fields
        if not all(test(getattr(value, name)) for name, test in fields.items()):
            raise Unsavable(value)
        return {tag: [_encoded(getattr(value, name)) for name in fields]}
    match value:
        case float() if not math.isfinite(value):
            return {"float": [repr(value)]}
        case None | int() | float() | str():
            return value
        case tuple():
            return [*map(_encoded, value)]
        case list():
            return {"list": [*map(_encoded, value)]}
        case dict():
            return {"dict": [[_encoded(key), _encoded(item)] for key, item in value.items()]}
        case bytes():
            return {"bytes": [base64.b64encode(value).decode()]}
        case complex():
            return {"complex": [_encoded(value.real), _encoded(value.imag)]}
        case torch.device():
            return {"device": [value.type]}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": [str(value).removeprefix("torch.")]}
    raise Unsavable(value)


def decode(text: memoryview, expected: type[Expected], gpu: int = 0) -> Expected:
    """Reads one record, and checks the type of each field. `gpu` is the index of CUDA devices."""
    try:
        value = _decoded(json.loads(bytes(text).decode()), gpu)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise BadFile(f"it is malformed: {str(error)[:200]}") from None
    if not isinstance(value, expected):
        raise BadFile(f"it is malformed: a part holds no {_TAGS[expected]}")
    return value


def _decoded(value: object, gpu: int) -> object:
    if isinstance(value, list):
        return tuple([_decoded(item, gpu) for item in value])
    if not isinstance(value, dict):
        return value
    ((tag, given),) = value.items()
    if not isinstance(given, list):
        raise ValueError(f"a {tag!r} has no fields")
    fields: list[Any] = [_decoded(field, gpu) for field in given]
    if record := _RECORDS.get(tag):
        tests = record.fields.values()
        if len(fields) != len(tests) or not all(map(_passes, tests, fields)):
            raise ValueError(f"a {tag} has a field that it cannot have")
        return (record.build or record.kind)(*fields)
    match tag, fields:
        case "list", _:
            return fields
        case "dict", _:
            return dict(fields)
        case "float", ["inf" | "-inf" | "nan" as name]:
            return float(name)
        case "bytes", [str(text)]:
            return base64.b64decode(text, validate=True)
        case "complex", [float(real), float(imaginary)]:
            return complex(real, imaginary)
        case "device", ["cpu" | "meta" | "cuda" as name]:
            return torch.device(name, gpu) if name == "cuda" else torch.device(name)
        case "torch", [str(name)]:
            if not isinstance(found := vars(torch).get(name), _TORCH_NAMES):
                raise ValueError(f"this torch has no type {name!r}")
            return found
    raise ValueError(f"it has an unknown {tag!r}")

"""Writing kernels and plans in the syntax that `text` describes."""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from .._core.index import Expr, bounds, symbols
from .kernel import EFFECTS, Index, Instr, Kernel, const_value, kernel_indices
from .layout import row_major
from .plan import (
    Allocate,
    Buffer,
    Call,
    Contraction,
    Let,
    Plan,
    Ref,
    Release,
    Results,
    Step,
    View,
    plan_indices,
)

TYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


@dataclass(frozen=True, slots=True)
class Opaque:
    """What text keeps of an object that it cannot rebuild, such as a tensor or a function."""

    description: str


def format_kernel(kernel: Kernel) -> str:
    return "\n".join([*_symbols(kernel_indices(kernel), {}), *_kernel(kernel)]) + "\n"


def format_plan(plan: Plan) -> str:
    lines = _symbols(plan_indices(plan), plan.hints)
    lines += [_buffer(buffer) for buffer in plan.buffers.values()]
    lines += [f"define({n}, {_argument(value, plan)})" for n, value in plan.constants.items()]
    lines.append(_call("inputs", *plan.inputs))
    lines += [format_step(step, plan) for step in plan.steps]
    lines.append(_call("outputs", *[_argument(output, plan) for output in plan.outputs]))
    return "\n".join(lines) + "\n"


def format_step(step: Step, plan: Plan) -> str:
    match step:
        case Kernel():
            return "\n".join(_kernel(step))
        case Contraction():
            return "\n".join(_contraction(step, plan))
        case Allocate(buffer, reuses):
            return _call("allocate", buffer, reuses=reuses)
        case Release(names):
            return _call("release", *names)
        case Let(name, value):
            return f"{name} = let({value})"
    return _call_step(step, plan)


def format_instr(position: int, instr: Instr) -> str:
    op, dtype, args, attr = instr
    values = [f"v{arg}" for arg in args]
    if op == "const":
        text = _call(op, type_name(dtype), _number(instr))
    elif op == "load":
        text = _call(op, type_name(dtype), f"{attr.buffer}[{attr.index}]", *values)
    elif op in ("store", "scatter"):
        combine = attr.combine and _quoted(attr.combine)
        text = _call(op, f"{attr.buffer}[{attr.index}]", *values, combine=combine)
    elif op in ("cast", "bitcast"):
        text = _call(op, type_name(dtype), *values)
    elif op in ("index", "scalar", "bind"):
        text = _call(op, *values, str(attr))
    elif op in ("reduce", "scan"):
        text = _call(op, *values, _quoted(attr))
    elif op == "check":
        text = _call(op, *values, attr.error, _quoted(attr.message))
    else:
        text = _call(op, *values)
    return text if op in EFFECTS else f"v{position} = {text}"


def type_name(dtype: torch.dtype) -> str:
    return TYPE_NAMES.get(dtype, str(dtype))


def _call(function: str, *args: str, **keywords: str | None) -> str:
    named = [f"{name}={value}" for name, value in keywords.items() if value is not None]
    return f"{function}({', '.join([*args, *named])})"


def _quoted(text: str) -> str:
    return json.dumps(text) if text.isascii() else repr(text)


def _list(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _origins(origins: Sequence[str]) -> str | None:
    return _list(map(_quoted, origins)) if origins else None


def _number(instr: Instr) -> str:
    """Returns the shortest digits that give the constant back."""
    value = const_value(instr)
    if instr.dtype is torch.float32 and 0 < abs(value) < 1e38:
        for digits in range(1, 10):
            short = float(f"{value:.{digits}g}")
            if struct.pack("f", short) == struct.pack("f", value):
                return repr(short)
    return repr(value)


def _symbols(indices: Iterable[Index], hints: Mapping[str, int]) -> list[str]:
    found = {symbol.name: bounds(symbol) for index in indices for symbol in symbols(index)}
    lines = []
    for name in sorted(found.keys() | hints.keys()):
        limits = map(str, found.get(name, ()))
        hint = str(hints[name]) if name in hints else None
        lines.append(f"{name} = {_call('symbol', *limits, hint=hint)}")
    return lines


def _kernel(kernel: Kernel, head: str = "kernel") -> list[str]:
    heads = [_call(head, _quoted(str(kernel.device)), origins=_origins(kernel.origins))]
    for role, loops in (("outer", kernel.outer), ("inner", kernel.inner)):
        if loops:
            heads.append(_call(role, *[f"{loop.name}={loop.extent}" for loop in loops]))
    body = [format_instr(position, instr) for position, instr in enumerate(kernel.body)]
    return [f"with {', '.join(heads)}:", *[f"    {line}" for line in body or ["pass"]]]


def _contraction(step: Contraction, plan: Plan) -> list[str]:
    head = _call(
        "contraction",
        *[_view(x, plan) for x in (step.result, step.left, step.right)],
        bias=_view(step.bias, plan) if step.bias else None,
        window=step.window and _tuple([*map(_list, step.window[:3]), str(step.window.groups)]),
        keeps_result=None if step.keeps_result else "False",
        origins=_origins(step.origins),
    )
    lines = [line for formula in step.formulas for line in _kernel(formula, "formula")]
    lines += _kernel(step.epilogue, "epilogue") if step.epilogue else []
    return [f"with {head}:", *[f"    {line}" for line in lines]] if lines else [head]


def _buffer(buffer: Buffer) -> str:
    args = [type_name(buffer.dtype), _list(buffer.sizes)]
    if buffer.strides != row_major(buffer.sizes):
        args.append(_list(buffer.strides))
    device = None if str(buffer.device) == "cpu" else _quoted(str(buffer.device))
    storage = None if buffer.storage == buffer.name else buffer.storage
    return f"{buffer.name} = {_call(buffer.source, *args, device=device, storage=storage)}"


def _call_step(call: Call, plan: Plan) -> str:
    args = [_argument(arg, plan) for arg in call.args]
    if call.kwargs:
        args.append(f"**{_argument(call.kwargs, plan)}")
    text = _call(
        call.kind,
        _call(_argument(call.target, plan), *args),
        op=_quoted(call.op),
        writes=_list(sorted(call.writes)) if call.writes else None,
        pure=None if call.pure else "False",
        origins=_origins(call.origins),
    )
    return text if call.results is None else f"{_results(call.results)} = {text}"


def _results(results: Results) -> str:
    if isinstance(results, tuple | list):
        return _tuple([_results(part) for part in results])
    return results or "_"


def _view(view: View, plan: Plan) -> str:
    buffer = plan.buffers.get(view.buffer)
    if buffer and view == buffer.view():
        return view.buffer
    dtype = None if buffer and buffer.dtype is view.dtype else type_name(view.dtype)
    layout = _list(view.sizes), _list(view.strides), str(view.offset)
    return _call("view", view.buffer, *layout, dtype=dtype)


def _argument(value: object, plan: Plan) -> str:
    match value:
        case View():
            return _view(value, plan)
        case Ref(name):
            return f"ref({name})"
        case Opaque(description):
            return f"opaque({_quoted(description)})"
        case str():
            return _quoted(value)
        case None | int() | float() | Expr():
            return str(value)
        case torch.dtype() | torch.layout() | torch.memory_format():
            return str(value)
        case complex():
            return f"complex({value.real}, {value.imag})"
        case torch.device():
            return f"device({_quoted(str(value))})"
        case list():
            return _list([_argument(item, plan) for item in value])
        case tuple():
            return _tuple([_argument(item, plan) for item in value])
        case Mapping():
            pairs = [f"{_argument(k, plan)}: {_argument(v, plan)}" for k, v in value.items()]
            return f"{{{', '.join(pairs)}}}"
        case torch.Tensor():
            return _argument(Opaque(f"{type_name(value.dtype)}{list(value.shape)}"), plan)
    if hasattr(value, "overloadpacket"):
        return f"torch.ops.{value}"
    return _argument(Opaque(getattr(value, "__name__", type(value).__name__)), plan)

"""The functions beside torch's operators that a program may call by name."""

import math
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch

from .._compat.ops import lstm_steps
from . import attention, checks, chunks, collectives, control, recurrent, tensors

_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "getitem"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "not_", "lshift", "rshift"),
)
_MATH = ("floor", "ceil", "trunc", "sqrt", "log2", "pow")
_TORCH = ("sym_float", "sym_int", "sym_ite", "sym_max", "sym_min", "sym_not", "sym_sqrt", "sym_sum")
_CONTROL = (
    *("invoke", "invoke_after", "cond", "switch", "while_loop", "while_loop_history"),
    *("scan", "map_rows", "associative_scan"),
)

# Saved files use these names, so none may go or come to take other arguments.
ROUTINES: Mapping[str, Callable[..., object]] = MappingProxyType(
    {
        **{f"operator.{name}": getattr(operator, name) for name in _OPERATORS},
        **{f"math.{name}": getattr(math, name) for name in _MATH},
        **{f"torch.{name}": getattr(torch, name) for name in _TORCH},
        **{name: getattr(control, name) for name in _CONTROL},
        **{function.__name__: function for function in (round, min, max, int, float, bool)},
        "require_order": checks.require_order,
        "require_range": checks.require_range,
        "attend": attention.attend,
        "attend_backward": attention.attend_backward,
        "hides_later_keys": attention.hides_later_keys,
        "redo_doubtful_rows": attention.redo_doubtful_rows,
        "with_strides": tensors.with_strides,
        "in_chunks": chunks.in_chunks,
        "add_product": chunks.add_product,
        "lstm_layer_with_workspace": recurrent.lstm_layer_with_workspace,
        "lstm_steps": lstm_steps.lstm_steps,
        "lstm_steps_backward": lstm_steps.lstm_steps_backward,
        "wait": collectives.wait,
    }
)
_NAMES = MappingProxyType({id(function): name for name, function in ROUTINES.items()})


def routine_name(function: object) -> str | None:
    return _NAMES.get(id(function))

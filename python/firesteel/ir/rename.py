"""Pointing a step at other buffers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from .kernel import ACCESSES, Kernel
from .plan import Call, Contraction, Ref, Step, View

_Step = TypeVar("_Step", bound=Step)


def rename_buffers(step: _Step, names: Mapping[str, str]) -> _Step:
    """Points a step at other buffers, each of which holds its elements at the same indices."""
    if isinstance(step, Kernel):
        body = [
            instr._replace(attr=instr.attr._replace(buffer=names[instr.attr.buffer]))
            if instr.op in ACCESSES and instr.attr.buffer in names
            else instr
            for instr in step.body
        ]
        return replace(step, body=tuple(body))
    if isinstance(step, Contraction):
        result, left, right, bias = rename_views(
            (step.result, step.left, step.right, step.bias), names
        )
        formulas = tuple([rename_buffers(formula, names) for formula in step.formulas])
        epilogue = step.epilogue and rename_buffers(step.epilogue, names)
        return replace(
            step,
            result=result,
            left=left,
            right=right,
            bias=bias,
            formulas=formulas,
            epilogue=epilogue,
        )
    if isinstance(step, Call):
        args, kwargs = rename_views((step.args, step.kwargs), names)
        written = frozenset(names.get(name, name) for name in step.writes)
        return replace(step, args=args, kwargs=kwargs, writes=written)
    return step


def rename_views(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, View):
        return replace(value, buffer=names[value.buffer]) if value.buffer in names else value
    if isinstance(value, Ref):
        return Ref(names[value.name]) if value.name in names else value
    if isinstance(value, list | tuple):
        items = [rename_views(item, names) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: rename_views(item, names) for key, item in value.items()}
    return value

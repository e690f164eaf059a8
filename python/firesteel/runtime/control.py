"""Branches and loops, whose bodies are loaded programs."""

from collections.abc import Sequence
from typing import Any

import torch

from .replay import Boxed

Values = Sequence[Any]


def invoke(body: Boxed, *operands: object) -> Values:
    return body(list(operands))


def invoke_after(dependencies: object, body: Boxed, single: bool, *operands: object) -> object:
    results = body(list(operands))
    return results[0] if single else results


def cond(predicate: object, if_true: Boxed, if_false: Boxed, operands: Values) -> Values:
    return (if_true if predicate else if_false)(list(operands))


def switch(index: int | torch.Tensor, branches: Sequence[Boxed], operands: Values) -> Values:
    return branches[min(max(int(index), 0), len(branches) - 1)](list(operands))


def while_loop(condition: Boxed, body: Boxed, start: Values, captured: Values) -> Values:
    carried = start
    while condition([*carried, *captured])[0]:
        carried = body([*carried, *captured])
    return _fresh(start) if carried is start else carried


def while_loop_history(condition: Boxed, body: Boxed, start: Values, captured: Values) -> Values:
    """Stacks every iteration's values for backward; with no iteration, those at the start."""
    history, carried = [], start
    while condition([*carried, *captured])[0]:
        history.append(carried := body([*carried, *captured]))
    return _stacked(history or [start])


def scan(body: Boxed, start: Values, sequences: Values, captured: Values) -> Values:
    """Carries values over at least one step, and stacks what else each step gives."""
    history, carried = [], start
    for step in zip(*sequences):
        results = body([*carried, *step, *captured])
        carried = results[: len(start)]
        history.append(results[len(start) :])
    return (*carried, *_stacked(history))


def map_rows(body: Boxed, sequences: Values, captured: Values) -> Values:
    return scan(body, (), sequences, captured)


def associative_scan(combine: Boxed, sequences: Values, captured: Values) -> Values:
    """Combines from left to right, since the function need not commute."""
    steps = zip(*sequences)
    history: list[Values] = [next(steps)]
    for step in steps:
        history.append(combine([*history[-1], *step, *captured]))
    return _stacked(history)


def _fresh(values: Values) -> Values:
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]


def _stacked(history: Sequence[Values]) -> Values:
    return [
        torch.stack(column) if isinstance(column[0], torch.Tensor) else column[-1]
        for column in zip(*history)
    ]

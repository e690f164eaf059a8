"""Runs a derivative, as an autograd node whose backward is the next derivative."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.aot.differentiable_backward import Gradients, batched, unbatched
from ..._compat.runtime import is_unallocated_zeros, without_autocast
from ..._compat.tensors.autograd_nodes import wanted_gradients
from .names import Name, gradient_name
from .steps import Step
from .table import DerivativeTable


class History(NamedTuple):
    """Says which call of a block this is, and which backward passes have gone through it."""

    table: DerivativeTable
    symbols: Sequence[int]
    steps: tuple[Step, ...] = ()


def differentiate(
    history: History,
    known: Mapping[Name, Tensor],
    variables: Gradients,
    wanted: Sequence[int],
    gradients: Gradients,
) -> dict[int, Tensor | None]:
    """Take one more step. Of `variables`, only the place in autograd's graph counts."""
    given = {at: x for at, x in enumerate(gradients) if x is not None}
    if not given or not wanted:
        return {}
    tensors, level = unbatched([*given.values()])
    batch = None if level is None else len(tensors[0])
    step = Step(tuple(given), tuple(wanted), batch, torch.is_grad_enabled())
    names = [gradient_name(len(history.steps), at) for at in given]
    known = {**known, **dict(zip(names, map(_in_memory, tensors)))}
    history = history._replace(steps=(*history.steps, step))
    if step.creates_graph:
        results = _DerivativeFunction.apply(history, known, *variables, *tensors)
    else:
        results = _run(history, known)[0]
    return dict(zip(wanted, batched(results, level)))


def _in_memory(x: Tensor) -> Tensor:
    return x.clone() if is_unallocated_zeros(x) else x.resolve_conj().resolve_neg()


def _run(history: History, known: Mapping[Name, Tensor]) -> tuple[Gradients, dict[Name, Tensor]]:
    """Give the last step's results, and the values that it keeps for the next."""
    derivative = history.table.find(history.steps, history.symbols, known)
    args = [*derivative.sizes(history.symbols), *(known[name] for name in derivative.needs)]
    with without_autocast():
        values: Sequence[Any] = derivative.run(args)
    count = len(history.steps[-1].wanted)
    return values[:count], dict(zip(derivative.keeps, values[count:]))


class _DerivativeFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, history: History, known: dict[Name, Tensor], *variables: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        results, kept = _run(history, known)
        known = known | kept
        ctx.history, ctx.names = history, [*known]
        ctx.save_for_backward(*known.values(), *variables)
        ctx.set_materialize_grads(False)
        # One tensor may be several results, or a gradient that came in.
        return tuple(None if x is None else x.detach() for x in results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.names)
        known, variables = dict(zip(ctx.names, saved)), saved[count:]
        wanted = [at - 2 for at in wanted_gradients(ctx)]
        found = differentiate(ctx.history, known, variables, wanted, gradients)
        return None, None, *map(found.get, range(len(variables)))

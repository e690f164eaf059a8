"""Traces a block again with some backward passes behind it, and compiles the last of those."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Interpreter, Node, traceback

from ... import pipeline
from ..._compat.aot.fresh_sizes import FreshSizes
from ..._compat.aot.retracing import trace_with_autograd
from ..._compat.tensors import fake_results
from ..._compat.tensors.examples import base_of
from ...context.job import Job
from ...context.session import Session
from ..dropouts import results_from_masks
from .blueprint import Blueprint, TensorInput
from .names import STANDS_FOR, Name, gradient_name, name_values
from .origin import Holding
from .resuming import Resumption
from .steps import Derivative, Step


def compile_derivative(
    blueprint: Blueprint,
    holding: Holding,
    steps: Sequence[Step],
    symbols: Sequence[int],
    known: Collection[Name],
    session: Session,
) -> Derivative:
    """Compile it for these values of the symbols. It may read what is `known`."""
    sizes = FreshSizes(blueprint.symbols, symbols)

    def derive(*args: Any) -> list[Tensor | None]:
        variables = [args[at].requires_grad_() for at in holding.differentiable]
        inputs = [x.clone() if at in holding.written else x for at, x in enumerate(args)]
        results = _forward(blueprint, inputs)
        for order, step in enumerate(steps):
            results, gradients = _backward(step, order, results, variables)
            variables += gradients
        return results

    with session.recorder.phase("aot_autograd"), fake_results.as_in_eager():
        examples = [_example(form, sizes) for form in blueprint.inputs]
        gm = trace_with_autograd(derive, examples, sizes.mode, pipeline.decompositions())
    names = _unambiguous_names(gm.graph, sizes)
    names |= {new: names[old] for old, new in results_from_masks(gm.graph).items() if old in names}
    resumed = Resumption(gm.graph, names, known, blueprint.shrunk, sizes)
    keeps = resumed.return_costly_values() if steps[-1].creates_graph else ()
    options = replace(blueprint.options, mode="default", check_kernels=False)
    job = Job(options, "backward", frozenset(), session.recorder, session.kernels)
    program = pipeline.compile_graph(gm, job)
    return Derivative(program, resumed.needs, keeps, sizes.source(resumed.sizes), sizes.guards())


def _example(form: Any, sizes: FreshSizes) -> object:
    if not isinstance(form, TensorInput):
        return sizes.size(form)
    shape, strides = ([*map(sizes.size, part)] for part in (form.sizes, form.strides))
    with sizes.mode:
        if not form.offset:
            return torch.empty_strided(shape, strides, dtype=form.dtype, device=form.device)
        extent = form.offset + 1 + sum(size * stride for size, stride in zip(shape, strides))
        memory = torch.empty(extent, dtype=form.dtype, device=form.device)
        return memory.as_strided(shape, strides, form.offset).detach()


def _forward(blueprint: Blueprint, inputs: list[Any]) -> list[Any]:
    with blueprint.modes.entered(), torch.enable_grad():
        results = Interpreter(blueprint.listing.module()).run(*inputs)
    return [
        inputs[at] if kind == "input" else base_of(results[at]) if kind == "base" else results[at]
        for kind, at in blueprint.returned
    ]


def _backward(
    step: Step, order: int, outputs: Sequence[Any], variables: Sequence[Tensor]
) -> tuple[list[Tensor | None], list[Tensor]]:
    """Give a step's results, and what stands for the gradients that it is given."""
    gradients = [_stand_in(outputs[at], step, gradient_name(order, at)) for at in step.given]
    live = [n for n, at in enumerate(step.given) if outputs[at].requires_grad]
    reached: list[int] = []

    def pull(*given: Tensor) -> tuple[Tensor, ...]:
        found = torch.autograd.grad(
            [outputs[step.given[n]] for n in live],
            [variables[at] for at in step.wanted],
            given,
            retain_graph=True,
            create_graph=step.creates_graph,
            allow_unused=True,
        )
        reached.extend(n for n, x in enumerate(found) if x is not None)
        # `vmap` cannot return nothing.
        return (*(found[n] for n in reached), given[0])

    run = pull if step.batch is None else torch.func.vmap(pull)
    found = dict(zip(reached, run(*(gradients[n] for n in live)))) if live else {}
    return [found.get(n) for n in range(len(step.wanted))], gradients


def _stand_in(output: Tensor, step: Step, name: Name) -> Tensor:
    shape = output.shape if step.batch is None else (step.batch, *output.shape)
    with traceback.annotate({STANDS_FOR: name}):
        return torch.empty(shape, dtype=output.dtype, device=output.device).requires_grad_()


def _unambiguous_names(graph: Graph, sizes: FreshSizes) -> dict[Node, Name]:
    """Names spell sizes as they were in the first trace, where two may be equal by chance."""
    inputs = dict(enumerate(graph.find_nodes(op="placeholder")))
    names = name_values(graph, inputs, sizes.in_first_trace)
    if not sizes.symbols:
        return names
    meanings: dict[Name, set[Name | None]] = {}
    exact = name_values(graph, inputs, repr)
    for node, name in names.items():
        meanings.setdefault(name, set()).add(exact.get(node))
    return {node: name for node, name in names.items() if len(meanings[name]) == 1}

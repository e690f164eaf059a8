"""Scenarios that repeat a layer, and the ways of compiling them.

A scenario takes a stand-in for `torch.compile` and asserts against eager.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import firesteel
from tests.blocks import layers

DEPTH = 3
WIDTH = 8


@dataclass(frozen=True)
class Scenario:
    body: Callable
    # Whether its layers must come out as blocks that share their code.
    reused: bool
    # Whether a second run must find everything in the disk cache.
    stored: bool

    def run(self, reuse_blocks):
        torch.compiler.reset()
        firesteel.reset()
        torch.manual_seed(0)
        options = {"reuse_blocks": reuse_blocks}
        self.body(
            functools.partial(torch.compile, backend="firesteel", fullgraph=True, options=options)
        )
        return firesteel.stats()


SCENARIOS: dict[str, Scenario] = {}


def scenario(body=None, *, reused=True, stored=True):
    if body is None:
        return functools.partial(scenario, reused=reused, stored=stored)
    SCENARIOS[body.__name__] = Scenario(body, reused, stored)
    return body


def layer(x, weight):
    gate = F.linear(x, weight)
    return (x + F.linear(torch.tanh(gate) * x, weight.t()) * 0.5).sin()


def stack(step=layer):
    return layers.stack(step)


def inputs(rows=4, grad=True):
    """The same `(x, weights)` on every call."""
    return layers.inputs(DEPTH, grad, rows, WIDTH)


def gradients(x, weights):
    return [tensor.grad for tensor in (x, *weights)]


def train(model, rows=4):
    x, weights = inputs(rows)
    out = model(x, weights)
    out.square().sum().backward()
    return out, gradients(x, weights)


def agree(observe, model, compile, **tolerance):
    """`observe` sees the same with the compiled model as with the eager one."""
    compiled = compile(model)
    tolerance = {"rtol": 1e-4, "atol": 1e-5, **tolerance}
    torch.testing.assert_close(observe(compiled), observe(model), **tolerance)
    return compiled

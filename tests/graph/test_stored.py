"""`Analysis.is_stored`, against the buffers that are left in the scheduled plan."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import firesteel
from firesteel.context.options import Options
from firesteel.graph.analysis import Analysis
from firesteel.ir.plan import View, leaves, writes
from firesteel.lowering.called import is_called
from firesteel.lowering.draft import Draft
from firesteel.lowering.driver import lower
from firesteel.schedule import schedule
from firesteel.targets.choice import targets_for

OPS = [
    lambda a, b: a @ b,
    lambda a, b: a + b,
    lambda a, b: a.sin(),
    lambda a, b: a.t(),
    lambda a, b: a.topk(4).values,
    lambda a, b: a.softmax(-1),
    lambda a, b: a.sum(0).expand(4, 4),
    lambda a, b: torch.ones_like(a),
    lambda a, b: a**0,
    lambda a, b: torch.cat([a, b])[:4],
]


def random_function(seed):
    def f(x, y):
        choices, values = random.Random(seed), [x, y]
        for _ in range(8):
            values.append(choices.choice(OPS)(*choices.choices(values[-3:], k=2)))
        return values[-1]

    return f


def test_what_is_called_stored_has_a_buffer_that_is_filled(monkeypatch):
    drafts, finish = [], Draft.finish
    monkeypatch.setattr(Draft, "finish", lambda self, *a: drafts.append(self) or finish(self, *a))
    claims = fused = 0
    for seed in range(30):
        gm = make_fx(random_function(seed), tracing_mode="fake")(*torch.ones(2, 4, 4).clone())
        analysis = Analysis(gm, "inference", is_called)
        targets = targets_for(Options())
        plan = schedule(lower(gm, Options(), targets, pytest.fail), targets)
        filled = set(plan.inputs).union(*map(writes, plan.steps))
        for node, value in drafts[-1].values.items():
            in_memory = all(x.buffer in filled for x in leaves(value) if isinstance(x, View))
            assert in_memory or not analysis.is_stored(node), (seed, node)
            claims += analysis.is_stored(node) and node.op == "call_function"
            fused += not in_memory
    assert min(claims, fused) > 30


def test_a_pass_is_told_of_inputs_outputs_and_what_calls_take_and_give():
    answers = {}

    def ask(gm, analysis):
        answers.update({node.name: analysis.is_stored(node) for node in gm.graph.nodes})

    def f(x):
        return (x.sin().cos().t() @ x).topk(2).values.exp().neg()

    with firesteel.register_pass(ask):
        torch.compile(f, backend="firesteel")(torch.ones(4, 4))
    assert {name for name, is_stored in answers.items() if not is_stored} == {
        "sin",
        "exp",
        "output",
    }
    assert {"cos", "mm", "topk", "getitem", "neg"} < set(answers)

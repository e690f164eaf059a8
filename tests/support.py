"""Comparing a compiled function with eager, in everything that a caller can see."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import firesteel
from firesteel.ir.verify import verify_plan
from firesteel.schedule import stages


def compiled(fn, dynamic=False, **options):
    return torch.compile(fn, backend="firesteel", fullgraph=True, dynamic=dynamic, options=options)


def compiled_for_threads(fn, **options):
    """Torch 2.11 sets `fullgraph` and `dynamic` for all threads, and a race leaves them set."""
    return torch.compile(fn, backend="firesteel", options=options)


def assert_matches_eager(fn, *args, dynamic=False, fallbacks=(), options=None, **tolerance):
    """`fallbacks` names the ops expected to run through ATen. Returns the compile's stats."""
    return assert_all_match_eager(
        fn, [args], dynamic=dynamic, fallbacks=fallbacks, options=options, **tolerance
    )


def assert_all_match_eager(fn, calls, dynamic=False, fallbacks=(), options=None, **tolerance):
    """One compiled function takes each tuple of arguments in turn."""
    torch.compiler.reset()
    firesteel.reset()
    ours = compiled(fn, dynamic, **(options or {}))
    for args in calls:
        assert_same(observed(ours, args), observed(fn, args), **tolerance)
    stats = firesteel.stats()
    assert stats.graphs > 0
    assert set(stats.fallback_ops) == set(fallbacks), stats.fallback_ops
    return stats


def assert_raises_like_eager(fn, good, bad, **options):
    """Compiled on the `good` arguments, it raises on the `bad` ones what eager raises."""
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*copy.deepcopy(bad))
    ours = compiled(fn, **options)
    ours(*copy.deepcopy(good))
    with pytest.raises(eager.type) as raised:
        ours(*copy.deepcopy(bad))
    assert type(raised.value) is eager.type


def schedule_and_verify(plan, targets, donated, *late):
    """Stands in for `pipeline.schedule`."""
    verify_plan(plan)
    for scheduled in stages(plan, targets, donated, *late):
        verify_plan(scheduled)
    return scheduled


def observed(fn, args):
    """The results of a call on copies of `args`, then those copies, then their gradients."""
    args = copy.deepcopy(args)
    results = tree_leaves(fn(*args))
    inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    differentiable = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
    if differentiable:
        torch.autograd.backward(differentiable, tangents_for(differentiable))
    return [*results, *inputs, *(x.grad for x in inputs if x.is_leaf and x.requires_grad)]


def tangents_for(results):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(r.shape, generator=generator).to(r) for r in results]


def assert_same(got, want, **tolerance):
    for at, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        facts, expected = _facts(ours, got), _facts(theirs, want)
        assert facts == expected, f"value {at} is {facts}, but in eager {expected}"
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)


def _facts(value, everything):
    if not isinstance(value, torch.Tensor):
        return type(value)
    facts = {"dtype": value.dtype, "shape": value.shape, "requires_grad": value.requires_grad}
    if value.layout is torch.strided and value.numel():
        facts["strides"] = [step for size, step in zip(value.shape, value.stride()) if size > 1]
        facts["shares memory with"] = [
            position
            for position, other in enumerate(everything)
            if isinstance(other, torch.Tensor)
            and other.layout is torch.strided
            and other.untyped_storage().data_ptr() == value.untyped_storage().data_ptr()
        ]
    return facts


def recorded_results(monkeypatch, owner, name):
    """A list that gathers what the function returns from now on."""
    results, function = [], getattr(owner, name)

    def recording(*args):
        results.append(function(*args))
        return results[-1]

    monkeypatch.setattr(owner, name, recording)
    return results

"""An entry must not outlive what its block meant when it was compiled."""

import contextlib
import functools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import firesteel

X = torch.linspace(-1, 1, 8)
aten = torch.ops.aten


def hits_after_matching(function, want=None):
    torch.compiler.reset()
    firesteel.reset()
    got = torch.compile(function, backend="firesteel")(X)
    torch.testing.assert_close(got, function(X) if want is None else want)
    return firesteel.stats().cache_hits


@contextlib.contextmanager
def scaling_op(namespace, factor):
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define("times(Tensor x) -> Tensor")
        library.impl("times", lambda x: x * factor, "CompositeImplicitAutograd")
        yield


@pytest.mark.parametrize("namespace", ["aten", "prims"])
def test_an_op_added_to_one_of_torchs_namespaces(namespace):
    for factor in (2, 3):
        with scaling_op(namespace, factor):
            op = getattr(torch.ops, namespace).times
            assert hits_after_matching(lambda x: op(x) + 1) == 0  # noqa: B023


def test_an_op_that_a_lowering_calls():
    with firesteel.register_lowering(aten.sin, lambda x: torch.ops.changing.times(x)):
        for factor in (2, 3):
            with scaling_op("changing", factor):
                hits_after_matching(lambda x: x.sin(), X * factor)


def test_the_lowering_of_a_custom_op_leaves_other_blocks_stored():
    with scaling_op("changing", 2):
        hits_after_matching(lambda x: x.sin())
        with firesteel.register_lowering(torch.ops.changing.times, torch.ops.changing.times):
            assert hits_after_matching(lambda x: x.sin()) == 1


def scaled(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    ("owner", "name", "values", "function"),
    [
        (torch, "relu", [torch.abs, scaled(2), scaled(3)], lambda x: F.relu(x)),
        (torch.Tensor, "tanh", [functools.partialmethod(torch.sin)], lambda x: F.tanhshrink(x)),
        (torch._C._nn, "silu", [torch.no_grad()(scaled(n)) for n in (2, 3)], lambda x: F.silu(x)),
        (F.leaky_relu, "__defaults__", [(0.5, False)], lambda x: F.leaky_relu(x)),
    ],
)
def test_a_patched_function(owner, name, values, function):
    original = getattr(owner, name)
    for value in values:
        with mock.patch.object(owner, name, value):
            assert hits_after_matching(function) == 0
        if name == "__defaults__":
            setattr(owner, name, original)
    assert [hits_after_matching(function) for _ in range(2)] == [0, 1]


def test_a_patch_is_seen_by_the_blocks_in_memory():
    torch.compile(lambda x: F.relu(x), backend="firesteel")(X)
    with mock.patch.object(torch, "relu", torch.abs):
        assert torch.equal(torch.compile(lambda y: F.relu(y), backend="firesteel")(X), X.abs())


@pytest.mark.filterwarnings("ignore:.*[Oo]verrid")
@pytest.mark.parametrize("key", ["CPU", "AutogradCPU"])
def test_a_replaced_kernel(key):
    hits_after_matching(lambda x: x.sinh() + 1)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sinh", lambda x: x * 2, key)
        hits_after_matching(lambda x: x.sinh() + 1, X * 2 + 1)
    assert hits_after_matching(lambda x: x.sinh() + 1) == 1


def test_constants_that_were_flushed_are_not_used_afterwards():
    def function(x):
        return (x * 0 + 1e-40) * 1e38

    compiled = torch.compile(function, backend="firesteel")
    try:
        for flush in (True, False, True):
            torch.set_flush_denormal(flush)
            torch.testing.assert_close(compiled(X), function(X))
    finally:
        torch.set_flush_denormal(False)


@torch.library.custom_op("lowered::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(lambda x: torch.empty_like(x))


def test_a_custom_op_whose_lowering_changes():
    def function(x):
        return doubled(x) + 1

    for factor, hits in ((2, 0), (3, 0), (2, 1)):
        lowering = partial(torch.mul, other=factor)
        with firesteel.register_lowering(torch.ops.lowered.doubled, lowering):
            assert hits_after_matching(function, X * factor + 1) == hits
    assert hits_after_matching(function) == 0

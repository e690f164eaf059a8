"""A compile that is stopped part of the way through, by Ctrl-C or by `kill -9`."""

import gc
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest
import torch
from filelock import FileLock

import firesteel
from firesteel import lazy, pipeline
from firesteel.targets.llvm.assemble import Assembler
from tests.support import compiled

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

STAGES = {
    "tracing": (torch.fx.Graph, "eliminate_dead_code"),
    "lowering": (pipeline, "lower"),
    "machine code": (Assembler, "object_code"),
    "storing": (os, "replace"),
}


def model(x):
    return (x @ x).tanh().softmax(-1)


def check(call):
    x = torch.linspace(-1, 1, 16).view(4, 4)
    torch.testing.assert_close(call(x), model(x))


def hits_and_misses_of_a_new_start():
    torch.compiler.reset()
    firesteel.reset()
    check(compiled(model))
    return firesteel.stats().cache_hits, firesteel.stats().cache_misses


def assert_no_lock_is_held(cache_dir):
    (path,) = cache_dir.glob("locks/*")
    with FileLock(path).acquire(blocking=False) as lock:
        assert lock.is_locked


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_compile_leaves_a_cache_that_works(stage, cache_dir):
    context = multiprocessing.get_context("fork")
    reached = context.Event()

    def hang(*args, **kwargs):
        reached.set()
        time.sleep(600)

    def work():
        with mock.patch.object(*STAGES[stage], hang):
            check(compiled(model))

    child = context.Process(target=work)
    child.start()
    try:
        assert reached.wait(120)
    finally:
        child.kill()
        child.join()
    assert child.exitcode == -signal.SIGKILL
    assert_no_lock_is_held(cache_dir)
    assert [hits_and_misses_of_a_new_start() for _ in "12"] == [(0, 1), (1, 0)]


def interrupt(call, stage):
    with mock.patch.object(*STAGES[stage], side_effect=KeyboardInterrupt):  # noqa: SIM117
        with pytest.raises(KeyboardInterrupt):
            check(call)
    assert gc.isenabled()
    assert torch.is_grad_enabled()
    assert type(torch.ones(1) + 1) is torch.Tensor


@pytest.mark.parametrize("stage", STAGES)
def test_after_ctrl_c_the_same_function_compiles(stage, cache_dir):
    call = compiled(model)
    interrupt(call, stage)
    assert_no_lock_is_held(cache_dir)
    assert list(cache_dir.glob("blocks/*")) == []
    check(call)
    assert firesteel.stats().graphs == 1
    assert hits_and_misses_of_a_new_start() == (1, 0)


def test_after_ctrl_c_a_model_with_shared_layers_compiles():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return model(x)

    layers, x = torch.nn.Sequential(Layer(), Layer(), Layer()), torch.randn(4, 4)
    call = firesteel.compile(layers)
    interrupt(call, "lowering")
    torch.testing.assert_close(call(x), layers(x))
    assert firesteel.stats().unique_blocks == 1


def test_after_ctrl_c_lazy_tensors_keep_their_pending_work():
    x = torch.randn(4, 4)
    pending = model(lazy.to_lazy(x))
    interrupt(lambda _: lazy.sync(), "lowering")
    torch.testing.assert_close(lazy.materialize(pending), model(x))

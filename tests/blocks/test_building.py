"""Kernels are built on another thread while the next block is traced."""

import threading

import pytest
import torch
from torch import nn

from firesteel import pipeline
from firesteel.errors import CompileError
from firesteel.targets.choice import Llvm
from tests.support import compiled


def three_blocks():
    layers = [nn.Sequential(nn.LayerNorm(8), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Softplus(), *layers, nn.Softmax(-1)).requires_grad_(False)


def test_tracing_does_not_wait_for_the_kernels_of_an_earlier_block(monkeypatch):
    graphs, all_are_traced, waits = [], threading.Event(), []
    compile_graph, compile_kernels = pipeline.compile_graph, Llvm.compile_kernels

    def counted(graph, job):
        graphs.append(graph)
        if len(graphs) == 3:
            all_are_traced.set()
        return compile_graph(graph, job)

    def held_back(target, requests):
        waits.append(all_are_traced.wait(60))
        return compile_kernels(target, requests)

    monkeypatch.setattr(pipeline, "compile_graph", counted)
    monkeypatch.setattr(Llvm, "compile_kernels", held_back)
    model, x = three_blocks(), torch.randn(4, 8)
    torch.testing.assert_close(compiled(model)(x), model(x))
    assert waits == [True] * 3


def test_a_failure_to_build_fails_the_compile_and_is_not_remembered(monkeypatch):
    def refuse(target, requests):
        raise CompileError("no room on the disk")

    model, x = three_blocks(), torch.randn(4, 8)
    with monkeypatch.context() as patch, pytest.raises(Exception, match="no room on the disk"):
        patch.setattr(Llvm, "compile_kernels", refuse)
        compiled(model)(x)
    for thread in threading.enumerate():
        if thread.name.startswith("firesteel-kernels"):
            thread.join()
    torch.testing.assert_close(compiled(model)(x), model(x))

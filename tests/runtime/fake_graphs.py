"""A stand-in for CUDA graphs, on the CPU.

As on a GPU, nothing runs while capturing, and a replay repeats the same launches at the same
addresses. After each replay, all that any graph has ever produced is overwritten, as the sharing
of one pool allows.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from firesteel._compat import cuda_graphs
from firesteel._compat.runtime import reinterpret
from firesteel.runtime.cpu import CpuKernel
from firesteel.runtime.recording import Recording
from firesteel.targets import sequences


def at_this_address(tensor):
    return reinterpret(tensor, tuple(tensor.shape), tensor.stride(), 0)


class FakeGraphs:
    def __init__(self, monkeypatch):
        self.captures = self.replays = self.plain_launches = 0
        self.capturing = None
        self.failure = None
        self.produced = []
        world, load, borrow = self, CpuKernel.load, cuda_graphs.borrowed_memory

        class Graph:
            def capture_begin(self, pool, capture_error_mode):
                assert world.capturing is None and capture_error_mode == "thread_local"
                self.launches = world.capturing = []
                self.mode = _Recorder(world).__enter__()

            def capture_end(self):
                self.mode.__exit__(None, None, None)
                world.capturing = None
                if world.failure:
                    raise RuntimeError(world.failure)
                world.captures += 1

            def replay(self):
                world.replays += 1
                with torch.inference_mode():
                    for launch in self.launches:
                        launch()

        def borrowed_memory(tensor):
            self.produced.append(tensor.untyped_storage())
            return borrow(tensor)

        def replay_and_overwrite(recording, args, replay=Recording.replay):
            results = replay(recording, args)
            for storage in self.produced:
                storage.fill_(255)
            return results

        def load_kernel(kernel):
            return lambda *args, launch=load(kernel): self.launch(launch, args)  # noqa: B008

        monkeypatch.setattr(Recording, "replay", replay_and_overwrite)
        monkeypatch.setattr(CpuKernel, "load", load_kernel)
        monkeypatch.setattr(sequences, "MOST_LAUNCHES", 1)
        monkeypatch.setattr(cuda_graphs, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(cuda_graphs, "current_stream", lambda device: id(self))
        monkeypatch.setattr(cuda_graphs, "borrowed_memory", borrowed_memory)
        for name, value in {
            "CUDAGraph": Graph,
            "Stream": lambda device: None,
            "graph_pool_handle": object,
            "synchronize": lambda device: None,
            "device": lambda device: contextlib.nullcontext(),
            "stream": lambda stream: contextlib.nullcontext(),
            "is_current_stream_capturing": lambda: self.capturing is not None,
        }.items():
            monkeypatch.setattr(cuda_graphs, "torch", _with_cuda(cuda_graphs.torch, name, value))

    def launch(self, kernel, args):
        if self.capturing is None:
            self.plain_launches += 1
            kernel(*args)
        else:
            fixed = tree_map_only(torch.Tensor, at_this_address, args)
            self.capturing.append(lambda: kernel(*fixed))


class _Overlay:
    def __init__(self, below, **names):
        self._below = below
        vars(self).update(names)

    def __getattr__(self, name):
        return getattr(self._below, name)


def _with_cuda(module, name, value):
    """Only firesteel sees the change."""
    return _Overlay(module, cuda=_Overlay(module.cuda, **{name: value}))


class _Recorder(TorchDispatchMode):
    def __init__(self, world):
        super().__init__()
        self.world = world

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "waits for the GPU"
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        fixed, named = tree_map_only(torch.Tensor, at_this_address, (args, kwargs))
        if op._schema.is_mutable:
            self.world.capturing.append(lambda: op(*fixed, **named))
            return kwargs.get("out", args[0])
        results = op(*args, **kwargs)
        targets = [at_this_address(x) for x in tree_leaves(results)]
        self.world.capturing.append(
            lambda: [a.copy_(b) for a, b in zip(targets, tree_leaves(op(*fixed, **named)))]
        )
        return results

"""A stand-in for CUDA graphs, on the CPU.

As on a GPU, nothing runs while capturing, and a replay repeats the same launches at the same
addresses. Before each replay, all that the graphs of its pool have ever left there is overwritten,
as the sharing of a pool allows.
"""

import contextlib
from collections import defaultdict
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from firesteel._compat.gpu import cuda_graphs
from firesteel._compat.runtime import reinterpret
from firesteel.runtime import native
from firesteel.runtime.cpu import CpuKernel


def at_this_address(tensor):
    return reinterpret(tensor, tuple(tensor.shape), tensor.stride(), 0)


class FakeGraphs:
    def __init__(self, monkeypatch):
        self.captures = self.replays = self.plain_launches = 0
        self.capturing = None
        self.failure = None
        self.reserved = self.growth = 0
        self.written = defaultdict(list)  # By pool: the storages that were made while capturing.
        self.pool = None
        world, load, empty = self, CpuKernel.load, native.empty_strided_cpu

        class Graph:
            def capture_begin(self, pool, capture_error_mode):
                assert world.capturing is None and capture_error_mode == "thread_local"
                self.launches = world.capturing = []
                self.pool = world.pool = pool

            def capture_end(self):
                world.capturing = None
                failure, world.failure = world.failure, None
                if failure:
                    raise RuntimeError(failure)
                world.captures += 1
                world.reserved += world.growth

            def replay(self):
                world.replays += 1
                for storage in world.written[self.pool]:
                    storage.fill_(255)
                with torch.inference_mode():
                    for launch in self.launches:
                        launch()

        def allocate(*args):
            tensor = empty(*args)
            if self.capturing is not None:
                self.written[self.pool].append(tensor.untyped_storage())
            return tensor

        def load_kernel(kernel):
            return lambda *args, launch=load(kernel): self.launch(launch, args)  # noqa: B008

        monkeypatch.setattr(native, "empty_strided_cpu", allocate)
        monkeypatch.setattr(CpuKernel, "load", load_kernel)
        monkeypatch.setattr(cuda_graphs, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(cuda_graphs, "current_stream", lambda device: id(self))
        monkeypatch.setattr(cuda_graphs, "_leave_capture", lambda device, pool: None)
        stream = SimpleNamespace(device=torch.device("cpu"), wait_stream=lambda other: None)
        for name, value in {
            "CUDAGraph": Graph,
            "Stream": lambda device: stream,
            "current_stream": lambda device: stream,
            "memory_reserved": lambda device: self.reserved,
            "memory_allocated": lambda device: self.reserved,
            "mem_get_info": lambda device: (1, 1),
            "graph_pool_handle": object,
            "device": lambda device: contextlib.nullcontext(),
            "stream": lambda stream: _Recorder(self),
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
        launches_nothing = op.overloadpacket in (torch.ops.aten.set_, torch.ops.aten.new_empty)
        if op.is_view or launches_nothing or self.world.capturing is None:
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

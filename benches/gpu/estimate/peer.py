"""Has Inductor write its Triton for the same step, through all its passes, and counts that."""

import contextlib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import KernelCallLine
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.fx_passes import pad_mm
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import GridExpr, config_to_dict
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from firesteel.graph.gpu_matmuls import SHORTEST_SIDE
from firesteel.targets.triton.device import H100

from . import machine_code
from .absent import PROPERTIES
from .counts import Estimate, Launch, least_bytes

_LIBRARY = re.compile(r"mm|convolution|attention")


class _Counted(BaseException):
    """Ends the step once it is compiled, since it cannot run."""


def estimate(model: Callable, step: Callable[[Callable], object], with_code: bool) -> Estimate:
    """`step` calls its argument as it would the model. `with_code` compiles the kernels too."""
    parts: list[Estimate] = []

    def backend(gm, inputs):
        compile_fx.compile_fx(gm, inputs)
        raise _Counted

    def compile_to_module(graph: GraphLowering) -> SimpleNamespace:
        parts.append(_of_graph(graph, with_code))
        return SimpleNamespace(call=None)

    torch.compiler.reset()
    with (
        _described_device(),
        config.patch(fx_graph_cache=False, compile_threads=1, use_static_cuda_launcher=False),
        torch._functorch.config.patch(
            force_non_lazy_backward_lowering=True, enable_autograd_cache=False
        ),
        patch.object(pad_mm, "_should_pad", _pads),
        patch.object(UniformValueConstantFolder, "run", _fold_on_the_cpu),
        patch.object(GraphLowering, "compile_to_module", compile_to_module),
        contextlib.suppress(_Counted),
    ):
        step(torch.compile(model, backend=backend, fullgraph=True, dynamic=False))
    launches = [launch for part in parts for launch in part.launches]
    return Estimate(launches, sum(part.least_bytes for part in parts))


@contextlib.contextmanager
def _described_device() -> Iterator[None]:
    known = {name: x for name, x in vars(PROPERTIES).items() if name in DeviceProperties._fields}
    target = GPUTarget("cuda", H100.capability, PROPERTIES.warp_size)
    active = SimpleNamespace(get_current_target=lambda: target)
    answers = (
        (DeviceProperties, "create", DeviceProperties("cuda", 0, cc=H100.capability, **known)),
        (scheduler, "has_triton", True),
        (pad_mm, "has_triton", True),
        (pad_mm, "has_triton_for_device", True),
        (torch.utils._triton, "has_triton", True),
        (torch.utils._triton, "triton_hash_with_backend", ""),
        (CudaInterface, "is_bf16_supported", True),
        (CudaInterface, "get_device_properties", PROPERTIES),
        (CudaInterface, "get_compute_capability", H100.capability),
        (CudaInterface, "current_device", 0),
        (compile_fx, "get_cuda_device_context", contextlib.nullcontext()),
        (triton_helpers, "set_driver_to_gpu", None),
    )
    with contextlib.ExitStack() as stack:
        # Some of these names are in only some versions of torch.
        for owner, name, answer in answers:
            stack.enter_context(patch.object(owner, name, return_value=answer, create=True))
        stack.enter_context(patch.object(driver, "_active", active))
        yield


class _OnTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        moved = {"device": torch.device("cpu")} if (kwargs or {}).get("device") else {}
        return func(*args, **(kwargs or {}) | moved)


def _fold_on_the_cpu(folder: UniformValueConstantFolder) -> object:
    """It finds constants by computing one element of each."""
    with _OnTheCpu():
        return super(UniformValueConstantFolder, folder).run()


def _pads(match, left, right, *rest) -> bool:
    """Inductor would time both ways. It is taken to pad the matmuls that firesteel does."""
    return min(*left.shape[-2:], right.size(-1)) >= SHORTEST_SIDE


def _of_graph(graph: GraphLowering, with_code: bool) -> Estimate:
    starts, enter = [], scheduler.Scheduler.enter_context

    def note(self, node) -> None:
        starts.append((node, len(graph.wrapper_code.lines)))
        enter(self, node)

    graph.init_wrapper_code()
    graph._update_scheduler()
    graph.wrapper_code.push_codegened_graph(graph)
    with patch.object(scheduler.Scheduler, "enter_context", note):
        graph.scheduler.codegen()
    lines = graph.wrapper_code.lines
    sources = {name: source for source, name in graph.wrapper_code.src_to_kernel.items()}
    launches = []
    for (node, start), (_, end) in itertools.pairwise([*starts, (None, len(lines))]):
        moved = _traffic(graph, node)
        if node.is_extern() and not isinstance(node.node, ir.MultiOutput):
            op = str(node.node.op_overload or node.node.python_kernel_name)
            if "view" not in op and "reshape" not in op:
                # firesteel's matmul of one row is a kernel, so its bytes count on both sides.
                is_library = _LIBRARY.search(op) and not (
                    "mm" in op and 1 in node.node.get_size()[-2:]
                )
                launches.append(Launch(op, "library" if is_library else "fallback", *moved))
        for line in lines[start:end]:
            if isinstance(line, KernelCallLine) and line.triton:
                extents = [int(x) for x in line.call_args if str(x).isdigit()]
                launch = Launch(line.kernel_name, "kernel", *moved, math.prod(extents))
                name = line.kernel_name
                launches.append(_with_code(launch, sources[name], extents) if with_code else launch)
            elif isinstance(line, str) and ".sum(dim=0" in line:
                launches.append(Launch("the sum of a workspace", "fallback", {}, {}))
    outputs = {_storage(graph, name) for name in graph.get_output_names()}
    return Estimate(launches, least_bytes(launches, outputs))


def _traffic(graph: GraphLowering, node) -> tuple[Counter[str], Counter[str]]:
    """Counts by the rule that firesteel's kernels are counted by."""
    uses, found = node.read_writes, (Counter(), Counter())
    made = {access.name for access in uses.writes} | graph.removed_buffers
    reads = [x for x in uses.reads if x.name not in made and not isinstance(x, WeakDep)]
    writes = [x for x in uses.writes if x.name not in graph.removed_buffers]
    for accesses, totals in zip((reads, writes), found):
        for access in accesses:
            buffer = graph.try_get_buffer(access.name)
            if buffer is None or not buffer.has_tensor_output():
                continue
            whole, size = int(buffer.get_numel()), buffer.get_dtype().itemsize
            count = int(math.prod(access.size)) if isinstance(access, MemoryDep) else whole
            name = _storage(graph, access.name)
            totals[name] = max(totals[name], min(totals[name] + count * size, whole * size))
    return found


def _storage(graph: GraphLowering, name: str) -> str:
    return graph.scheduler.mutation_real_name.get(name, name)


def _with_code(launch: Launch, source: str, extents: list[int]) -> Launch:
    tuner, shape, binary = _compiled(re.sub(r"Placeholder\.\w+_NAME", "kernel", source))
    names = [name for name in tuner.fn.arg_names if name.endswith("numel")]
    grid = GridExpr.from_meta(tuner.inductor_meta, shape)
    programs = math.prod(grid.eval_slow({**config_to_dict(shape), **dict(zip(names, extents))}))
    code = machine_code.read(binary.asm["cubin"], 0)
    return launch._replace(programs=programs, threads=32 * shape.num_warps, code=code)


@functools.cache
def _compiled(source: str):
    """Inductor would time a few block shapes. This takes the first."""
    tuner = PyCodeCache.load(source).kernel
    return tuner, tuner.configs[0], tuner._precompile_config(tuner.configs[0]).kernel

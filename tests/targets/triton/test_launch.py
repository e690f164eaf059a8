"""The path that a GPU takes, from a request to `cuLaunchKernel`, against a stand-in driver."""

import dataclasses
import functools
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from firesteel._compat import machine
from firesteel._compat.gpu.cuda import empty_strided_cuda
from firesteel._compat.gpu.triton_compiler import compile_source
from firesteel.context.options import Options
from firesteel.errors import CompileError
from firesteel.runtime import cuda_driver, gpu
from firesteel.targets import triton as target
from firesteel.targets.triton import autotune, building, device
from tests.ir.kernels import BY_NAME, assert_matches_interpreter, case
from tests.targets.triton.support import triton

from tests.targets.triton.fake_cuda import FakeCuda, context_of, stream_of  # isort: skip

compile_once = functools.cache(compile_source)


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    fake.contexts.append(context_of(0))

    def compile_and_record(source, capability):
        binary = compile_once(source, capability)
        fake.sources[binary] = source
        return binary

    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(building, "compile_source", compile_and_record)
    monkeypatch.setattr(gpu, "compile_source", compile_and_record)
    monkeypatch.setattr(device, "describe", lambda where: device.H100)
    monkeypatch.setattr(cuda_driver, "driver", functools.cache(lambda: cuda_driver.Driver(fake)))
    monkeypatch.setattr(cuda_driver, "stream_getter", lambda: stream_of)
    return fake


def moved(request, where):
    return request._replace(kernel=dataclasses.replace(request.kernel, device=torch.device(where)))


def for_cuda(requests, options, index=0):
    return target.compile_kernels([moved(r, f"cuda:{index}") for r in requests], options)


def tail(index=0):
    (generated,) = for_cuda([BY_NAME["tail"].request()], Options(), index)
    return generated.kernel, BY_NAME["tail"].arguments({})[0]


@pytest.mark.parametrize("name", ["symbolic", "softmax_symbolic"])
def test_sizes_choose_among_binaries_that_are_ready(cuda, name, monkeypatch):
    monkeypatch.setattr(gpu, "compile_source", None)
    assert_matches_interpreter(for_cuda, BY_NAME[name])
    assert len({launch.source for launch in cuda.launches}) == 2


def test_unaligned_tensors_get_a_kernel_of_their_own(cuda):
    assert_matches_interpreter(for_cuda, BY_NAME["symbolic"], misalign=1)
    (source,) = {launch.source for launch in cuda.launches}
    assert set(source.multiples) == {1} and len(cuda.modules) == 1


def test_a_batch_compiles_in_order(cuda):
    names = ["tail", "fill", "in_place", "row_sum"]
    results = for_cuda([BY_NAME[name].request() for name in names], Options())
    assert [result.kernel.variants[0].binary.entry for result in results] == names


def test_each_launch_is_on_the_current_stream(cuda, monkeypatch):
    streams = [0, 2**40]
    monkeypatch.setattr(cuda_driver, "stream_getter", lambda: lambda index: streams.pop())
    kernel, tensors = tail()
    launch = kernel.load()
    launch(*tensors)
    launch(*tensors)
    assert [made.stream for made in cuda.launches] == [2**40, None]


def test_a_kernel_runs_on_its_own_device_and_leaves_the_current_one(cuda):
    kernel, tensors = tail(index=1)
    kernel.load()(*tensors)
    assert [(made.context, made.stream) for made in cuda.launches] == [
        (context_of(1), stream_of(1))
    ]
    assert cuda.contexts == [None, context_of(0)]


def test_a_thread_with_no_context_can_launch(cuda):
    kernel, tensors = tail()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel.load(), *tensors).result()
    torch.testing.assert_close(tensors[1], tensors[0].tanh())


def test_a_binary_is_loaded_once(cuda):
    kernel, tensors = tail()
    for _ in range(2):
        pickle.loads(pickle.dumps(kernel)).load()(*tensors)
    assert (len(cuda.modules), len(cuda.launches)) == (1, 2)


def test_much_shared_memory_is_asked_for(cuda):
    kernel, tensors = tail()
    variant = kernel.variants[0]
    greedy = variant.binary._replace(shared_bytes=65536)
    cuda.sources = {greedy: variant.source}
    dataclasses.replace(kernel, variants=(variant._replace(binary=greedy),)).load()(*tensors)
    assert cuda.shared_limits == {1: 65536}


@pytest.mark.parametrize("index", [0, 1])
def test_a_refused_launch_raises(cuda, index):
    kernel, tensors = tail(index)
    cuda.failure = 701
    with pytest.raises(RuntimeError, match="701 in cuLaunchKernel: the driver's own words"):
        kernel.load()(*tensors)
    assert cuda.contexts == [None, context_of(0)]


def test_a_grid_past_the_limit_is_refused(cuda):
    fill = case("fill", "outer(i0=n0)", "store(p0[i0], const(u8, 1))", {"n0": 2**43 + 1})
    (generated,) = for_cuda([fill.request()], Options())
    with pytest.raises(RuntimeError, match=r"CUDA allows 2\*\*31 - 1"):
        generated.kernel.load()(torch.zeros(16), 2**43)


@pytest.mark.slow
def test_a_warm_start_does_not_import_triton(cuda):
    """Not even for the general variant, which the first process compiled at a launch."""
    script = """
import ctypes, pickle, sys
from types import SimpleNamespace
import torch
from firesteel.runtime import cuda_driver

called = []
library = SimpleNamespace(**{
    name: ctypes.CFUNCTYPE(ctypes.c_int, *types)(lambda *args, name=name: called.append(name) or 0)
    for name, types in cuda_driver.PROTOTYPES.items()
})
cuda_driver.driver = lambda: cuda_driver.Driver(library)
cuda_driver.stream_getter = lambda: abs
launch = pickle.load(sys.stdin.buffer).load()
launch(torch.ones(1003), torch.ones(1003))
launch(torch.ones(1004)[1:], torch.ones(1003))
assert called.count("cuLaunchKernel") == called.count("cuModuleLoadData") == 2
assert not {"triton", "firesteel.targets"} & set(sys.modules)
"""
    kernel, (x, y) = tail()
    kernel.load()(torch.cat([x[:1], x])[1:], y)
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(kernel), check=True)


def test_tritons_are_told_apart_without_a_distribution(monkeypatch, tmp_path):
    def fingerprint(version, library):
        (tmp_path / "_C").mkdir(exist_ok=True)
        (tmp_path / "__init__.py").write_text(f"__version__ = {version!r}")
        (tmp_path / "_C" / "libtriton.so").write_bytes(library)
        return machine._triton_build.__wrapped__()

    spec = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda name: spec)
    builds = [("3.6.0", b"a"), ("3.7.0", b"a"), ("3.7.0", b"ab"), ("3.6.0", b"a")]
    assert len({fingerprint(*build) for build in builds}) == 3


def test_the_prototypes_are_those_of_cuda_h():
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    for name, parameters in cuda_driver.PROTOTYPES.items():
        plain = name.removesuffix("_v2")
        renamed = re.search(rf"#define {plain}\s+({plain}_v\d)", header)
        assert name == (renamed[1] if renamed else plain)
        declared = re.search(rf"CUDAAPI {plain}\(([^)]*)\)", header)[1].split(",")
        handle = r"\*|\bCU(context|module|function|stream)\b"
        widths = [8 if re.search(handle, parameter) else 4 for parameter in declared]
        assert [cuda_driver.ctypes.sizeof(kind) for kind in parameters] == widths
    for name in vars(cuda_driver):
        if name.startswith("CU_"):
            value = re.search(rf"{name}(?:_AS_INT| =)\s+(\w+)", header)[1]
            assert getattr(cuda_driver, name) == int(value, 0)


def test_max_autotune_keeps_the_fastest_shape(cuda, monkeypatch):
    def by_programs(launch, args, where):
        launch(*args)
        return cuda.launches[-1].programs

    def on_the_host(request, make=autotune.made_up_arguments):
        return make(moved(request, "cpu"))

    monkeypatch.setattr(autotune, "time_launch", by_programs)
    monkeypatch.setattr(autotune, "made_up_arguments", on_the_host)
    assert_matches_interpreter(for_cuda, BY_NAME["tail"], Options(mode="max-autotune"))
    *timed, used = [launch.programs for launch in cuda.launches]
    assert used == min(timed) < timed[0]


def test_made_up_tensors_cover_every_access():
    before, after = autotune.made_up_arguments(BY_NAME["padding"].request())
    assert (before.storage_offset(), len(before), len(after)) == (16, 104, 126)


def test_what_timing_could_change_or_break_is_not_timed():
    def suits(name, deterministic):
        return autotune.suits(moved(BY_NAME[name].request(), "cuda:0"), deterministic)

    assert suits("row_sum", False) and suits("tail", True)
    assert not suits("row_sum", True) and not suits("gather", False)


def test_other_devices_are_refused():
    with pytest.raises(CompileError, match="CPUs and NVIDIA GPUs, not for mps"):
        target.compile_kernels([moved(BY_NAME["tail"].request(), "mps")], Options())


def test_memory_is_allocated_on_the_device_that_is_named(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda *args: "current")
    allocate = functools.partial(empty_strided_cuda, (2, 3), (1, 2), torch.int8)
    with FakeTensorMode():
        assert allocate(1) == "current"
        other = allocate(0)
    assert (other.device, other.stride()) == (torch.device("cuda:0"), (1, 2))


def test_tuning_has_real_memory_inside_a_fake_mode(monkeypatch):
    given = []
    monkeypatch.setattr(
        autotune, "time_launch", lambda launch, args, where: given.append(args) or 1
    )
    rival, request = SimpleNamespace(load=lambda: None), BY_NAME["tail"].request()
    with FakeTensorMode():
        autotune.fastest(request, [rival])
    assert type(given[0][0]) is torch.Tensor

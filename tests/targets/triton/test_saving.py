"""GPU programs go through the format. Nothing here needs a GPU."""

from dataclasses import replace

import pytest
import torch

from firesteel.runtime import Program
from firesteel.runtime.actions import NewTensor
from firesteel.runtime.gpu import CudaKernel
from firesteel.saving import gpu
from firesteel.saving.contents import Build
from firesteel.saving.encoding import decode, encode
from firesteel.saving.loader import _build_for_this_machine
from tests.ir.kernels import BY_NAME, assert_matches_interpreter
from tests.targets.triton.fake_models import programs_for
from tests.targets.triton.test_launch import building, cuda, device, for_cuda  # noqa: F401


def through_a_file(program, index):
    constants = {
        name: gpu.GpuKernel.of(x) if isinstance(x, CudaKernel) else x
        for name, x in program.constants.items()
    }
    return decode(memoryview(encode(replace(program, constants=constants))), Program, index)


@pytest.mark.slow
@pytest.mark.parametrize("misalign", [0, 1])
def test_every_variant_runs_with_no_compiler(cuda, monkeypatch, misalign):  # noqa: F811
    monkeypatch.setattr(gpu, "compile_source", building.compile_source)
    monkeypatch.setattr("firesteel.runtime.gpu.compile_source", None)

    def saved_and_read(requests, options):
        (generated,) = for_cuda(requests, options)
        read = through_a_file(Program((), (), (), {"k": generated.kernel}), 1).constants["k"]
        return [generated._replace(kernel=read.on(1, 90))]

    assert_matches_interpreter(saved_and_read, BY_NAME["symbolic"], misalign=misalign)
    assert cuda.launches


@pytest.mark.slow
def test_a_program_is_read_for_any_device_index():
    def function(x):
        return (x @ x).softmax(0)

    (program,) = programs_for(device.H100, function, torch.empty(64, 64, device="meta"))
    read = through_a_file(program, 3)
    devices = {action.device for action in read.actions if isinstance(action, NewTensor)}
    assert devices == {torch.device("cuda", 3)} and len(read.actions) == len(program.actions)


@pytest.mark.parametrize("capability, found", [(None, "no GPU"), ((8, 6), "an sm_86 GPU")])
def test_a_file_for_another_gpu_says_so(monkeypatch, capability, found):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    with pytest.raises(RuntimeError, match=f"with an sm_90 GPU, and this machine is .* {found}"):
        _build_for_this_machine([Build(name, 90, ()) for name in ("sse2", "neon")], "file")

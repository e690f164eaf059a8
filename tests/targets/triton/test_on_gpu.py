"""The same comparisons on a real GPU."""

import subprocess
import sys

import pytest
import torch

from firesteel.context.options import Options
from tests.ir.kernels import BY_NAME, CASES, OP_CASES, assert_matches_interpreter, each_of
from tests.targets.triton.support import compile_kernels

pytestmark = pytest.mark.gpu

# A failed device assert ends all use of CUDA in its process.
FAILING = ("gather_out_of_range", "second_check_fails")
# Where the quotient overflows, eager's `fmod` is NaN on the CPU and exact on a GPU.
FLOAT_REMAINDERS = ("rem_f32", "rem_f64")


def check(case, deterministic=False, options=None, device="cuda:0", misalign=0):
    # Only then does the last of the colliding points win.
    overwrites = any(i.op == "scatter" and not i.attr.combine for i in case.kernel.body)
    torch.use_deterministic_algorithms(deterministic or overwrites)
    try:
        assert_matches_interpreter(compile_kernels, case, options, device=device, misalign=misalign)
    finally:
        torch.use_deterministic_algorithms(False)


@each_of([each for each in CASES if each.name not in FAILING])
def test_the_table(case):
    check(case)


def test_every_op_in_every_type():
    for each in OP_CASES:
        if each.name not in FLOAT_REMAINDERS:
            check(each)


@pytest.mark.parametrize("name", FLOAT_REMAINDERS)
def test_float_remainders(name):
    a, b = (column.cuda() for column in BY_NAME[name].given.values())
    result = torch.compile(torch.fmod, backend="firesteel")(a, b)
    torch.testing.assert_close(result, torch.fmod(a, b), rtol=0, atol=0, equal_nan=True)


@each_of([each for each in CASES if len(each.launches) > 1 or "scatter" in each.name])
def test_unaligned_and_deterministic(case):
    check(case, deterministic=True, misalign=1)


@pytest.mark.parametrize("name", ["broadcast", "transpose", "layer_norm", "column_sum"])
def test_max_autotune(name):
    check(BY_NAME[name], options=Options(mode="max-autotune"))


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(BY_NAME["softmax"], device="cuda:1")
    assert torch.cuda.current_device() == 0


def test_launches_follow_the_current_stream_into_a_cuda_graph():
    double = torch.compile(lambda x: x * 2, backend="firesteel")
    x = torch.ones(1000, device="cuda")
    double(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = double(x)
    x.fill_(4)
    graph.replay()
    assert y.eq(8).all()


def test_training_matches_eager():
    torch.manual_seed(0)
    layers = torch.nn.Embedding(50, 64), torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0)
    model = torch.nn.Sequential(*layers).cuda()
    tokens = torch.randint(50, (9, 3), device="cuda")
    results = []
    for run in (model, torch.compile(model, backend="firesteel")):
        output = run(tokens)
        results.append([output, *torch.autograd.grad(output.sin().sum(), [*model.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_an_index_out_of_range_is_a_device_assert():
    script = """
import torch
pick = torch.compile(lambda x, at: x[at] + 1, backend="firesteel")
pick(torch.ones(4, device="cuda"), torch.tensor([1, 9], device="cuda")).cpu()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0 and "IndexError" in result.stderr + result.stdout

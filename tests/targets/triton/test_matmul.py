"""`mode="max-autotune"`: Triton's matmul with its epilogue, and the choice against the library."""

import pytest
import torch
import torch.nn.functional as F

from firesteel.context.options import Options
from firesteel.targets.triton import autotune, device, matmul, matmul_choice
from tests.support import assert_matches_eager
from tests.targets.triton.fake_models import programs_for
from tests.targets.triton.support import cuobjdump, spilled_bytes

TUNED = {"target": "triton", "mode": "max-autotune-no-cudagraphs"}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def randn(*shapes, **settings):
    torch.manual_seed(0)
    return [torch.randn(shape, **settings) for shape in shapes]


def dense(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def test_bias_and_activation_join_the_matmul():
    stats = assert_matches_eager(dense, *randn((2, 9, 37), (21, 37), (21,)), options=TUNED, **CLOSE)
    assert (stats.kernels, stats.library_ops) == (0, {"triton.matmul": 1})


def test_training_keeps_what_backward_needs():
    args = randn((18, 5), (7, 5), (7,), requires_grad=True)
    assert assert_matches_eager(dense, *args, options=TUNED, **CLOSE).library_ops == {
        "triton.matmul": 3
    }


@pytest.mark.parametrize(
    "function, kernels",
    [
        (lambda a, b: (a @ b).view(2, 3, 6).transpose(0, 2).contiguous() * 2, 0),
        (lambda a, b: b.add_(a @ b), 1),
        (lambda a, b: (p := a @ b) + p.T, 1),
        (lambda a, b: (a @ b)[1:].sin(), 1),
        (lambda a, b: (a @ b).softmax(1), 1),
    ],
)
def test_only_a_follower_that_takes_each_sum_once_is_joined(function, kernels):
    stats = assert_matches_eager(function, *randn((6, 6), (6, 6)), options=TUNED, **CLOSE)
    assert stats.kernels == kernels and stats.library_ops == {"triton.matmul": 1}


def test_every_tile_shape_is_right(monkeypatch):
    args = randn((290, 70), (40, 70), (40,), dtype=torch.bfloat16)
    for tiles in matmul._TILES[1:]:
        monkeypatch.setattr(matmul, "_TILES", (tiles,))
        with torch.compiler.config.patch(force_disable_caches=True):
            assert_matches_eager(dense, *args, options=TUNED, rtol=2e-2, atol=2e-2)


@pytest.fixture
def timed(monkeypatch):
    """Has the choice made as for a GPU, from the given times. Collects what it was given."""
    seen, winner = [], matmul_choice._winner

    class AsIfOnAGpu:
        def __init__(self, view):
            self.view = view

        device = torch.device("cuda:0")

        def __getattr__(self, name):
            return getattr(self.view, name)

    def choose(library, options, rivals, args):
        return winner(library, options, rivals, [AsIfOnAGpu(args[0]), *args[1:]])

    def use(*times):
        def time_launch(launch, args, device):
            assert type(torch.ones(1)) is torch.Tensor, "made-up data needs real memory"
            seen.append(launch(*args))
            return times[min(len(seen), len(times)) - 1]

        monkeypatch.setattr(matmul_choice, "_winner", choose)
        monkeypatch.setattr(autotune, "time_launch", time_launch)

    return use


@pytest.mark.parametrize("ours, chosen", [(0.5, "triton.matmul"), (0.99, "aten.addmm.default")])
def test_the_library_stays_unless_it_clearly_loses(timed, ours, chosen):
    timed(1.0, ours)
    stats = assert_matches_eager(dense, *randn((5, 8), (6, 8), (6,)), options=TUNED, **CLOSE)
    assert stats.library_ops == {chosen: 1}


def test_sizes_that_change_keep_the_library():
    args = randn((5, 8), (6, 8), (6,))
    stats = assert_matches_eager(dense, *args, dynamic=True, options=TUNED, **CLOSE)
    assert "triton.matmul" not in stats.library_ops


@pytest.fixture
def set_precision():
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda precision: setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize(
    "dtype, precision, gpu, instruction",
    [
        (torch.bfloat16, "ieee", (90, 132), "HGMMA"),
        (torch.float32, "tf32", (80, 108), "TF32"),
        (torch.float32, "ieee", (90, 132), None),
    ],
)
def test_binaries_use_tensor_cores_as_torch_allows(
    monkeypatch, set_precision, dtype, precision, gpu, instruction
):
    set_precision(precision)
    monkeypatch.setattr(matmul, "_TILES", matmul._TILES[3:4])
    monkeypatch.setattr(matmul_choice, "_winner", lambda library, options, rivals, args: rivals[0])
    args = randn((2048, 1024), (4096, 1024), (4096,), dtype=dtype, device="meta")
    tuned = Options(mode="max-autotune")
    (program,) = programs_for(device.Gpu(*gpu), dense, *args, options=tuned)
    (binary,) = [k.variants[0].binary for k in program.constants.values() if hasattr(k, "variants")]
    code = cuobjdump(binary, "-sass")
    assert instruction in code if instruction else "MMA" not in code.replace("HFMA2.MMA", "")
    assert spilled_bytes(binary) == 0 and program.capture.obstacle is None


@pytest.mark.gpu
@pytest.mark.parametrize("rival", [None, *range(len(matmul._TILES))])
def test_on_a_gpu(monkeypatch, rival):
    if rival is not None:
        monkeypatch.setattr(matmul, "_TILES", matmul._TILES[rival : rival + 1])
        monkeypatch.setattr(matmul_choice, "_winner", lambda *args: next(iter(args[2]), None))
    args = randn((1000, 520), (776, 520), (776,), dtype=torch.float16, device="cuda")
    assert_matches_eager(dense, *args, options=TUNED, rtol=1e-2, atol=5e-2)

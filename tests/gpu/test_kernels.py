"""What Triton's interpreter cannot show: vectors, races, wide indices and many warps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.gpu.support import (
    BF16,
    F16,
    assert_like_eager,
    assert_near,
    compiled,
    randn,
    with_gradients,
)

pytestmark = pytest.mark.gpu


def test_more_than_2_31_elements():
    def scan(x, picks):
        y = x + 1
        return y, y.amax(1), y.amax(0), y.argmax(), y.gather(1, picks)

    growing, fixed = compiled(scan, dynamic=True), compiled(scan, dynamic=False)
    for ours, rows in ((growing, 24), (growing, 17000), (fixed, 17000)):
        x = torch.randint(32, (rows, 128256), dtype=torch.int8, device="cuda")
        x[-2, -3] = 99
        args = x, torch.randint(128256, (rows, 2), device="cuda")
        assert all(map(torch.equal, ours(*args), scan(*args)))
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [F16, torch.float32])
def test_indices_that_are_not_quite_runs(gpu, dtype):
    def moved(x, line, at):
        windows = line.unfold(0, 64, 1).flip(0)
        return (
            x.flip(-1) + x.roll(8, -1) + x.roll(-3, -2),
            [F.pad(x, (8, 4, 1, 1), mode) for mode in ("reflect", "replicate", "constant")],
            torch.cat([-x[..., 32:], x[..., :32], x[..., 4:12]], -1),
            x.repeat_interleave(2, -1)[..., 2:-6] + 1,
            x.triu(8) + x.tril(-1).mT,
            (F.pixel_shuffle(x, 2), F.interpolate(x, scale_factor=2.0), F.max_pool2d(x, 3, 2, 1)),
            (windows + x[0, 0].T, windows.amax(1)),
            (line[(at[:, None] - at).clamp(-16, 16) + 16], line[at.where(at < 20, at + 3)]),
            line[(at - 64) % 24],
        )

    x, line = randn(gpu, 4, 8, 64, 64, dtype=dtype), randn(gpu, 127, dtype=dtype)
    assert_like_eager(moved, x, line, torch.arange(64, device=gpu), share=2e-3)


ROWS = {
    "norm": (lambda x: F.layer_norm(x, x.shape[1:]), (700, 16384), torch.float32),
    "double": (lambda x: (x.softmax(1).cumsum(1), x.T.contiguous()), (300, 8192), torch.float64),
    "whole": (lambda x: (x.var(), x.argmax(), x.amax(0), x.cummax(0)), (5003, 1031), torch.float32),
    "odd": (lambda x: (x.log_softmax(1), x * 2, x.sum(0)), (333, 50257), BF16),
    "one": (lambda x: (x.softmax(0), x.cumsum(0), x.logcumsumexp(0)), (3_000_001,), torch.float32),
    "tall": (lambda x: (x.cumsum(0), x.softmax(0)), (70001, 24), torch.float32),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_of_a_models_size(gpu, name):
    function, shape, dtype = ROWS[name]
    assert_like_eager(function, randn(gpu, *shape, dtype=dtype, grad=name in ("norm", "odd")))


@pytest.mark.parametrize("words", [50257, 30522])
def test_a_head_and_its_loss(gpu, words):
    def loss(hidden, weight, bias, labels):
        logits = F.linear(hidden, weight, bias)
        return logits, F.cross_entropy(logits.float(), labels)

    rows, width = (1030, 256) if gpu == "cuda" else (9, 8)
    labels = torch.randint(words, (rows,), device=gpu)
    labels[::3] = -100
    shapes = (rows, width), (words, width), (words,)
    assert_like_eager(
        loss, *[randn(gpu, *s, dtype=BF16, grad=True) for s in shapes], labels, share=3e-2
    )


def test_updates_in_place_do_not_race(gpu):
    def update(x, y, counts, peaks, at):
        x.sub_(x.mean(1, keepdim=True)).div_(x.abs().amax(0))
        y[1:] = y[:-1] * 2
        y.add_(y.T.clone())
        counts.index_add_(0, at, torch.ones_like(at))
        peaks.scatter_reduce_(0, at, x.flatten()[: len(at)], "amax")

    at, fast = torch.randint(7, (1 << 20,), device=gpu), compiled(update)
    start = randn(gpu, 4099, 1000), randn(gpu, 2048, 2048), at.new_zeros(7), randn(gpu, 7) - 9
    for _ in range(5):
        ours, theirs = ([x.clone() for x in start] for _ in range(2))
        fast(*ours, at), update(*theirs, at)
        assert_near(ours, theirs)


def test_timing_ragged_matmuls_while_compiling():
    model = nn.Sequential(nn.Linear(520, 1000), nn.GELU()).to("cuda", BF16)
    x = randn("cuda", 1030, 520, dtype=BF16, grad=True)
    assert_like_eager(model, x, mode="max-autotune-no-cudagraphs")


def test_flex_attention_with_deep_pipelines():
    def near(batch, head, query, key):
        return (query >= key) & (query - key < 300)

    blocks, at = create_block_mask(near, None, None, 1000, 1000), torch.arange(1000, device="cuda")
    args = [randn("cuda", 2, heads, 1000, 128, dtype=BF16, grad=True) for heads in (8, 2, 2)]
    ours = compiled(lambda *qkv: flex_attention(*qkv, block_mask=blocks, enable_gqa=True))

    def dense(*qkv):
        return F.scaled_dot_product_attention(*qkv, near(0, 0, at[:, None], at), enable_gqa=True)

    assert_near(with_gradients(ours, args), with_gradients(dense, args))

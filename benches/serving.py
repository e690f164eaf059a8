"""Frozen float32 models beside ONNX Runtime and OpenVINO: `python -m benches.serving`.

The peers need the `bench` extra. Their exports are kept between runs. The models below are for
the other benchmarks too: `python -m benches quick --models benches.serving:mobilenet`.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.parse import quote

import torch
from rich.console import Console
from rich.table import Table
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from firesteel.bench.timing import format_seconds, interleave

from .harness.runner import ROOT, start_worker
from .saving import JOBS

WIDTH, LENGTH = 2048, 4096
PEERS = ("onnxruntime", "openvino")
MODELS = (
    "hf:sentence-transformers/all-MiniLM-L6-v2",
    "bert",
    "resnet50",
    "benches.serving:mobilenet",
)


class Int8Linear(nn.Module):
    """A linear layer with a scale for each output, as weight-only quantisation makes it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.levels = nn.Buffer(torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8))
        self.scales = nn.Buffer(torch.full([outputs], inputs**-0.5 / 128))

    def forward(self, x):
        return x @ self.levels.t().to(x.dtype) * self.scales


class WindowAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mask = create_block_mask(_in_window, None, None, LENGTH, LENGTH, "cpu")

    def forward(self, query, key, value):
        return flex_attention(query, key, value, block_mask=self.mask)


def _in_window(batch, head, row, column):
    return (row >= column) & (row - column < 128)


def _mlp(linear):
    return nn.Sequential(linear(WIDTH, 2 * WIDTH), nn.GELU(), linear(2 * WIDTH, WIDTH))


def mobilenet():
    import timm

    return timm.create_model("mobilenetv3_large_100"), torch.randn(1, 3, 224, 224)


def int8_batch_of_4():
    return _mlp(Int8Linear), torch.randn(4, WIDTH)


def bfloat16_prompt():
    return _mlp(nn.Linear).bfloat16(), torch.randn(128, WIDTH, dtype=torch.bfloat16)


def window_attention():
    return WindowAttention(), torch.randn(3, 1, 4, LENGTH, 64).unbind()


def measure(model: str, batch: int, exports: Path, rounds: int, saves: bool) -> dict[str, float]:
    """Times each contender in a fresh process, in turns. Gives the median seconds of a call."""
    export = exports / f"{quote(model, safe='')}-{batch}"
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not (export / "ready").exists():
            with start_worker(export) as maker:
                maker.create(f"{JOBS}:Maker", model, "onnxruntime", export, batch)
                maker.call("make")
            (export / "ready").touch()
        workers = {
            name: stack.enter_context(start_worker(scratch / name))
            for name in ("firesteel", *PEERS)
        }
        workers["firesteel"].create(f"{JOBS}:Frozen", model, batch)
        workers["firesteel"].call("check", export)
        for name in PEERS:
            workers[name].create(f"{JOBS}:Server", name, export)
            workers[name].call("prepare")
        if saves:
            with start_worker(folder := scratch / "saved") as maker:
                maker.create(f"{JOBS}:Maker", model, "firesteel", folder, batch)
                maker.call("make")
            workers["saved"] = stack.enter_context(start_worker(folder))
            workers["saved"].create(f"{JOBS}:Server", "firesteel", folder)
            workers["saved"].call("prepare")
        timers = {name: partial(worker.call, "time", 0.25) for name, worker in workers.items()}
        return {name: statistics.median(x) for name, x in interleave(timers, rounds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--exports", type=Path, default=ROOT / "benches/results/exports")
    parser.add_argument("--saved", action="store_true", help="also time `firesteel.save`'s file")
    options = parser.parse_args()
    gains: dict[str, list[float]] = {name: [] for name in ["firesteel", *["saved"] * options.saved]}
    table = Table("model", "batch", *PEERS, *gains, caption="In brackets: over the better peer")
    for model in options.models:
        for batch in options.batches:
            seconds = measure(
                model, batch, options.exports.resolve(), options.rounds, options.saved
            )
            row = [model, str(batch), *[format_seconds(seconds[name]) for name in PEERS]]
            for name, own in gains.items():
                own.append(min(seconds[peer] for peer in PEERS) / seconds[name])
                row.append(f"{format_seconds(seconds[name])} ({own[-1]:.2f}x)")
            table.add_row(*row)
            print(*row, flush=True)
    for title, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        table.add_row(
            title, "", *[""] * len(PEERS), *[f"{summary(x):.2f}x" for x in gains.values()]
        )
    Console(width=140).print(table)


if __name__ == "__main__":
    main()

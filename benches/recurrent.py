"""`nn.LSTM` and `nn.GRU` beside eager: `python -m benches.recurrent`."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

from firesteel.bench.probes import compare
from firesteel.bench.timing import format_seconds, interleave, seconds_per_call

# The batch and the width.
SIZES = ((1, 16), (1, 64), (1, 256), (16, 64), (32, 256), (64, 512))


def step(call: Callable[..., tuple], model: torch.nn.Module, x: torch.Tensor, training: bool):
    with torch.set_grad_enabled(training):
        output = call(x)[0]
    return [output], torch.autograd.grad(output.sum(), [*model.parameters()]) if training else []


def row(kind: type, batch: int, width: int, training: bool, options: argparse.Namespace) -> str:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, x = kind(width, width, num_layers=2), torch.randn(options.length, batch, width)
    compiled = torch.compile(model, backend="firesteel", fullgraph=True, dynamic=False)
    eager, ours = (partial(step, call, model, x, training) for call in (model, compiled))
    if not compare(ours(), eager())["right"]:
        raise SystemExit(f"{model} gives a wrong result.")
    steps = {"eager": eager, "firesteel": ours}
    timers = {name: partial(seconds_per_call, run, options.seconds) for name, run in steps.items()}
    theirs, own = map(statistics.median, interleave(timers, options.rounds).values())
    label = f"{kind.__name__}, {'training' if training else 'inference'} | {batch} | {width}"
    return f"| {label} | {format_seconds(theirs)} | {format_seconds(own)} | {theirs / own:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.1)
    options = parser.parse_args()
    print("| Two layers | batch | width | eager | firesteel | speed |\n|---|--:|--:|--:|--:|--:|")
    for kind in (torch.nn.LSTM, torch.nn.GRU):
        for training in (False, True):
            for batch, width in SIZES:
                print(row(kind, batch, width, training, options), flush=True)


if __name__ == "__main__":
    main()

"""Flatten and unflatten 1,000 tensors with firesteel, torch and optree.

python benches/pytree.py
"""

import time
import timeit
from collections import OrderedDict, namedtuple
from functools import partial

import optree
import torch
import torch.utils._pytree as torch_pytree
from rich.console import Console
from rich.table import Table

from firesteel import pytree

Slot = namedtuple("Slot", "key value")


def trees() -> dict[str, object]:
    x = torch.zeros(1)
    return {
        "flat list": [x] * 1000,
        "state dict": OrderedDict((f"layer{i}.weight", x) for i in range(1000)),
        "named pairs": tuple(Slot(x, x) for _ in range(500)),
        "nested": [{"weight": x, "moments": (x, x), "extra": [x, {"step": 1}]} for _ in range(200)],
    }


def microseconds(call) -> float:
    return min(timeit.repeat(call, timer=time.process_time, number=50, repeat=7)) / 50 * 1e6


def measure(flatten, tree) -> tuple[float, float]:
    leaves, spec = flatten(tree)
    assert len(leaves) == 1000
    return microseconds(partial(flatten, tree)), microseconds(partial(spec.unflatten, leaves))


def main() -> None:
    libraries = pytree.tree_flatten, torch_pytree.tree_flatten, optree.tree_flatten
    table = Table("tree", "step", "firesteel µs", "torch µs", "optree µs", "torch / firesteel")
    for name, tree in trees().items():
        times = zip(*(measure(flatten, tree) for flatten in libraries))
        for step, row in zip(("flatten", "unflatten"), times):
            table.add_row(name, step, *(f"{t:.1f}" for t in row), f"{row[1] / row[0]:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()

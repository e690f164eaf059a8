"""Compile time and memory on very large graphs, and memory over many calls and many compiles.

    python benches/stress.py [chain] [cat] [layers] [calls] [compiles]

Each measurement runs in a fresh process with an empty cache. Times are the backend's alone.
"""

import gc
import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

import firesteel


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def compile_figures(fn, *args, **options):
    before = resident_megabytes()
    got = torch.compile(fn, backend="firesteel", fullgraph=True, options=options)(*args)
    torch.testing.assert_close(got, fn(*args), rtol=1e-3, atol=1e-3)
    stats = firesteel.stats()
    own = sum(stats.seconds.values()) - stats.seconds.get("aot_autograd", 0)
    return (
        f"{sum(stats.seconds.values()):.1f} s ({own:.1f} s outside AOTAutograd), "
        f"{resident_megabytes() - before:.0f} MB, {stats.kernels} kernels"
    )


def chain(ops):
    """Ops that do not repeat, so that block reuse cannot help."""

    def fn(x):
        for step in range(ops // 2):
            x = x * 0.5 + step % 1009
        return x

    return compile_figures(fn, torch.randn(64), reuse_blocks=False)


def cat(inputs):
    pieces = [torch.randn(1 + at % 97, 8) for at in range(inputs)]
    return compile_figures(lambda *xs: torch.cat(xs) + 1, *pieces)


def layers(count):
    blocks = [torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0) for _ in range(count)]
    return compile_figures(torch.nn.Sequential(*blocks), torch.randn(4, 2, 16))


def growth(action, count):
    for _ in range(count // 10):
        action()
    before = resident_megabytes()
    for _ in range(count):
        action()
    return f"{resident_megabytes() - before:+.1f} MB"


def calls(count):
    fn = torch.compile(lambda x: (x @ x).softmax(-1), backend="firesteel")
    x = torch.randn(16, 16)
    return growth(lambda: fn(x), count)


def compiles(count):
    sizes = iter(range(2, 10 * count))

    def compile_anew():
        torch.compiler.reset()
        firesteel.reset()
        torch.compile(lambda x: (x * 2).softmax(-1), backend="firesteel")(torch.randn(next(sizes)))

    return growth(compile_anew, count)


SIZES = {
    chain: (5_000, 50_000),
    cat: (100, 1_000),
    layers: (50, 500),
    calls: (100_000,),
    compiles: (500,),
}


def main():
    table = Table("case", "size", "result")
    for case, sizes in SIZES.items():
        for size in sizes if case.__name__ in sys.argv[1:] or len(sys.argv) == 1 else ():
            with tempfile.TemporaryDirectory() as cache:
                os.environ["FIRESTEEL_CACHE_DIR"] = cache
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    table.add_row(case.__name__, f"{size:,}", fresh.apply(case, (size,)))
    Console().print(table)


if __name__ == "__main__":
    main()

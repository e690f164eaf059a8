"""Compile time and memory on very large graphs, memory over many calls and compiles, import time.

    python benches/stress.py [CASE[=SIZE,SIZE...] ...]

Each measurement runs in a process of its own, with an empty cache and the compiler imported. Times
are CPU time, so other load matters little.
"""

import argparse
import gc
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import firesteel
from firesteel.backend import backend
from firesteel.targets.llvm.assemble import Assembler


def resident_megabytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def compile_figures(fn, *args):
    """The backend's memory includes AOTAutograd's."""
    before_backend, kernel_seconds = [], []
    object_code = Assembler.object_code

    def measured_backend(gm, examples):
        before_backend.append(resident_megabytes())
        return backend(gm, examples)

    def timed_object_code(assembler, text):
        start = time.process_time()
        code = object_code(assembler, text)
        kernel_seconds.append(time.process_time() - start)
        return code

    start = time.process_time()
    with (
        mock.patch.object(time, "perf_counter", time.process_time),
        mock.patch.object(Assembler, "object_code", timed_object_code),
    ):
        got = torch.compile(fn, backend=measured_backend, fullgraph=True, dynamic=False)(*args)
    whole = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    torch.testing.assert_close(got, fn(*args), rtol=1e-3, atol=1e-3)
    seconds = firesteel.stats().seconds
    in_backend, traced = sum(seconds.values()), seconds["aot_autograd"]
    return (
        f"Dynamo {whole - in_backend:.1f} s, AOTAutograd {traced:.1f} s, "
        f"firesteel {in_backend - traced:.2f} s, backend's peak {peak - before_backend[0]:.0f} MB, "
        f"{len(kernel_seconds)} kernels, the slowest {max(kernel_seconds):.2f} s in LLVM"
    )


def chain(ops):
    """No two constants are equal, so that block reuse cannot help."""

    def fn(x):
        for step in range(ops // 2):
            x = x * 0.9999 + step / ops
        return x

    return compile_figures(fn, torch.randn(64))


def updates(count):
    """A chain of writes to one tensor."""

    def fn(x):
        rows = x.new_zeros(count, 8)
        for at in range(count):
            rows[at] = x + at
        return rows

    return compile_figures(fn, torch.randn(8))


def cat(inputs):
    pieces = [torch.randn(1 + at % 97, 8) for at in range(inputs)]
    return compile_figures(lambda *xs: torch.cat(xs) + 1, *pieces)


def layers(count):
    """Forward and backward."""
    blocks = [torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0) for _ in range(count)]
    return compile_figures(torch.nn.Sequential(*blocks), torch.randn(4, 2, 16))


def growth(action, count):
    """Beside a backend that does nothing, which shows what is Dynamo's."""
    found = []
    for name in ("eager", "firesteel"):
        step = action(name)
        for _ in range(count // 5):
            step()
        before = resident_megabytes()
        for _ in range(count):
            step()
        found.append(f'{resident_megabytes() - before:+.1f} MB with backend="{name}"')
    return ", ".join(found)


def calls(count):
    def action(name):
        fn = torch.compile(lambda x: (x @ x).softmax(-1), backend=name)
        x = torch.randn(16, 16, requires_grad=True)
        return lambda: fn(x).sum().backward()

    return growth(action, count)


def compiles(count):
    """Each has another size, and so misses the cache."""

    def action(name):
        sizes = iter(range(2, 10 * count))

        def compile_anew():
            torch.compiler.reset()
            firesteel.reset()
            torch.compile(lambda x: (x * 2).softmax(-1), backend=name)(torch.randn(next(sizes)))

        return compile_anew

    return growth(action, count)


IMPORTING = """
import time, torch
start = time.process_time()
import firesteel
print(time.process_time() - start)
"""


def imports(rounds):
    command = [sys.executable, "-c", IMPORTING]
    seconds = statistics.median(float(subprocess.check_output(command)) for _ in range(rounds))
    return f"`import firesteel` after `import torch` takes {1000 * seconds:.1f} ms"


CASES = {
    "chain": (chain, (500, 5_000, 50_000)),
    "updates": (updates, (200, 2_000)),
    "cat": (cat, (100, 300, 1_000)),
    "layers": (layers, (50, 150, 500)),
    "calls": (calls, (100_000,)),
    "compiles": (compiles, (500,)),
    "imports": (imports, (3,)),
}


def selection(text):
    name, _, sizes = text.partition("=")
    if name not in CASES:
        raise argparse.ArgumentTypeError(f"the cases are {', '.join(CASES)}")
    case, usual = CASES[name]
    return case, [int(size) for size in sizes.split(",")] if sizes else usual


def warm_up(cache):
    """Imports the compiler."""
    os.environ["FIRESTEEL_CACHE_DIR"] = cache
    torch.compile(lambda x: x.sin(), backend="firesteel")(torch.ones(2, requires_grad=True))
    torch.compiler.reset()
    firesteel.reset()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", type=selection, metavar="CASE[=SIZE,SIZE...]")
    chosen = parser.parse_args().cases or CASES.values()
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])
    for case, sizes in chosen:
        for size in sizes:
            with (
                tempfile.TemporaryDirectory() as cache,
                ProcessPoolExecutor(1, context, warm_up, (cache,)) as process,
            ):
                result = process.submit(case, size).result()
            print(f"{case.__name__:8} {size:7,}  {result}", flush=True)


if __name__ == "__main__":
    main()

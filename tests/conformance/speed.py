"""Times torch's operator samples at a realistic size, beside eager, on one thread."""

import argparse
import functools
import gc
import itertools
import json
import logging
import math
import statistics
import time
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import firesteel
from firesteel.backend import backend
from firesteel.bench.timing import format_seconds
from tests.conformance.cases import DTYPES, Call, all_cases, calls_of, traceable_random_ops
from tests.conformance.workers import survive

SLOW = 0.8
# Below this, a compiled call's fixed cost decides the ratio.
SHORTEST = 2e-4
_LONG_ENOUGH = 4e-3
_SAMPLES_TRIED = 4


def enlarged(call, factor):
    """Multiplies each size over 1, so that sizes which agreed still do. Values keep their range."""

    def tensor(x):
        if x.layout != torch.strided or x.numel() < 2:
            return x.detach()
        sizes = [size * factor if size > 1 else size for size in x.shape]
        if not x.is_floating_point():
            return x.detach().flatten()[torch.randint(x.numel(), sizes)]
        low, high = x.detach().nan_to_num(0, 0, 0).aminmax()
        return torch.rand(sizes, dtype=x.dtype) * (high - low) + low

    return Call(call.function, *tree_map_only(torch.Tensor, tensor, (call.args, call.kwargs)))


def realistic(call, elements):
    """Grows a call until a tensor has half so many elements, or it is slow. None if it cannot."""
    for step in itertools.count():
        larger = enlarged(call, math.ceil(1.4**step))
        start = time.process_time()
        try:
            results = larger.function(*larger.args, **larger.kwargs)
        except Exception:
            return None
        is_slow = step > 2 and time.process_time() - start > _LONG_ENOUGH
        if is_slow or 2 * _largest((larger[1:], results)) >= elements:
            return larger
        if step and _largest(larger[1:]) == _largest(call[1:]):
            return None


def timed(elements, case):
    """Gives the seconds of one call each way, or nothing if no sample can grow."""
    with warnings.catch_warnings(action="ignore"), traceable_random_ops(), torch.no_grad():
        samples = sorted(calls_of(case, None).values(), key=lambda call: -_largest(call[1:]))
        grown = (realistic(call, elements) for call in samples[:_SAMPLES_TRIED])
        if (call := next(filter(None, grown), None)) is None:
            return {}

        def eager(*args, **kwargs):
            return call.function(*args, **kwargs)

        torch.compiler.reset()
        firesteel.reset()
        ways = {"eager": eager, "ours": torch.compile(eager, backend=backend, dynamic=False)}
        seconds = dict.fromkeys(ways, math.inf)
        with torch.compiler.config.patch(force_disable_caches=True):
            for name in [*ways] * 6:
                start = time.process_time()
                ways[name](*call.args, **call.kwargs)
                seconds[name] = min(seconds[name], time.process_time() - start)
    shown = tree_map_only(torch.Tensor, lambda x: str([*x.shape]), (call.args, call.kwargs))
    return {**seconds, "call": repr(shown)[:160], "fallbacks": [*firesteel.stats().fallback_ops]}


def summary(records):
    """Lists the slow ops in Markdown, and sums up all that take long enough to judge."""
    judged = [x for x in records if max(x.get("eager", 0), x.get("ours", 0)) >= SHORTEST]
    judged.sort(key=_speed)
    slow = [x for x in judged if _speed(x) < SLOW]
    lines = ["| Case | eager | firesteel | speed | fallbacks | call |", "|---|--:|--:|--:|---|---|"]
    for x in slow:
        times = *map(format_seconds, (x["eager"], x["ours"])), f"{_speed(x):.2f}x"
        lines.append(f"| {' | '.join([x['case'], *times, ' '.join(x['fallbacks']), x['call']])} |")
    lines += [f"{x['case']}: {x['accident'][-200:]}" for x in records if "accident" in x]
    mean = statistics.geometric_mean([*map(_speed, judged)] or [1])
    counts = f"{len(judged)} of {len(records)} cases were timed"
    return "\n".join([*lines, f"{counts}: {mean:.2f}x eager, and {len(slow)} under {SLOW}x."])


def _speed(record):
    return record["eager"] / record["ours"]


def _largest(tree):
    return max([x.numel() for x in tree_leaves(tree) if isinstance(x, torch.Tensor)], default=0)


def _recorded(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["case"]: record for record in map(json.loads, lines)}


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.conformance.speed", description=__doc__)
    add = parser.add_argument
    add("entries", nargs="*", default=["*"], help="patterns of entry names, such as 'nn.*'")
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES[:1])
    add("--elements", type=int, default=1 << 20, help="of the largest tensor, roughly")
    add("--results", type=Path, default=Path(".conformance/speed.jsonl"), help="appended to")
    add("--resume", action="store_true", help="run only what the results lack")
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    args = parser.parse_args(argv)
    deadline, cases = time.monotonic() + args.seconds, all_cases(["op"], args.dtype, ["static"])
    cases = [case for case in cases if any(fnmatchcase(case.entry, p) for p in args.entries)]
    known = _recorded(args.results) if args.resume else {}
    waiting = [case for case in cases if str(case) not in known]
    if waiting and args.seconds:
        torch.set_num_threads(1)  # A pool of threads does not survive a fork.
        logging.disable(logging.CRITICAL)
        timed(1 << 8, waiting[0]._replace(entry="softmax", dtype="float32"))  # Workers inherit it.
        gc.freeze()
        args.results.parent.mkdir(parents=True, exist_ok=True)
        work = functools.partial(timed, args.elements)
        for case, record, accident in survive(work, waiting, 60, deadline=deadline):
            record = {"case": str(case), **({"accident": accident} if accident else record)}
            with args.results.open("a") as results:
                results.write(json.dumps(record) + "\n")
    known = _recorded(args.results)
    print(summary([known[str(case)] for case in cases if str(case) in known]))


if __name__ == "__main__":
    main()

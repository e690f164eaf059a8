"""Hashing and repeat finding: Rust against the same algorithm in Python, and how it scales.

python benches/hashing.py [--nodes 100000]
"""

import argparse
import bisect
import heapq
import itertools
import math
import multiprocessing
import operator
import resource
import time
from array import array

from firesteel._core.graph import Table, read_nodes

POINTWISE, VIEW, REDUCTION, LIBRARY = range(4)
WEIGHTS = (1, 1, 3, 6)
BASE, MASK = 0x9E3779B97F4A7C15, 2**64 - 1

# A decoder layer. A number says how many rows back an operand is; "w" is a weight of the layer's
# own, and "table" is shared by all layers.
NORM = [("pow", 1), ("mean", 1), ("add", 1), ("rsqrt", 1), ("mul", 5, 1), ("mul", "w", 1)]
ROTARY = [("mul", 1, "table"), ("neg", 2), ("mul", 1, "table"), ("add", 3, 1)]
LAYER = [
    *NORM,
    *[("linear", 1, "w"), ("view", 1), ("transpose", 1), *ROTARY],
    *[("linear", 8, "w"), ("view", 1), ("transpose", 1), *ROTARY],
    *[("linear", 15, "w"), ("view", 1), ("transpose", 1), ("attention", 11, 4, 1)],
    *[("transpose", 1), ("reshape", 1), ("linear", 1, "w"), ("add", 28, 1)],
    *NORM,
    *[("linear", 1, "w"), ("silu", 1), ("linear", 3, "w"), ("mul", 2, 1), ("linear", 1, "w")],
    ("add", 12, 1),
]
OPS = sorted({op for op, *_ in LAYER})
KIND_OF = {"linear": LIBRARY, "attention": LIBRARY, "mean": REDUCTION}
KIND_OF |= dict.fromkeys(["view", "transpose", "reshape"], VIEW)
KINDS = [KIND_OF.get(op, POINTWISE) for op in OPS]
WEIGHTS_PER_LAYER = sum(row.count("w") for row in LAYER)


def columns(nodes):
    """The table of a decoder with about this many nodes. Its last leaf is the input."""
    depth = nodes // (len(LAYER) + WEIGHTS_PER_LAYER)
    leaves = depth * WEIGHTS_PER_LAYER + 2
    weights = itertools.count(1)
    labels, offsets, operands = array("I"), array("I", [0]), array("I")
    for op, *reads in LAYER * depth:
        here = leaves + len(labels)
        for read in reads:
            operands.append(next(weights) if read == "w" else 0 if read == "table" else here - read)
        labels.append(OPS.index(op))
        offsets.append(len(operands))
    return leaves, labels, offsets, operands


def in_rust(leaves, labels, offsets, operands, kinds=KINDS):
    table = Table(leaves, labels, offsets, operands, [])
    found = table.find_repeats(kinds, [0] * leaves, [], [])
    return found, len({table.piece(start, end)[3] for start, end in found})


def in_python(leaves, labels, offsets, operands):
    """What `rust/src/graph` does when no cut is forbidden, step by step."""
    reads = [operands[start:end] for start, end in itertools.pairwise(offsets)]
    kinds = [KINDS[label] for label in labels]
    hashes = [_row_hash(label, len(row)) for label, row in zip(labels, reads)]
    sums = list(itertools.accumulate(hashes, lambda a, b: (a * BASE + b) & MASK, initial=0))

    def windows(length):
        shift = pow(BASE, length, 2**64)
        return [(end - start * shift) & MASK for start, end in zip(sums, sums[length:])]

    candidates = _candidates(_runs(hashes, windows), windows, kinds, _costs(leaves, reads, kinds))
    found = _choose(candidates)
    return found, len({_wiring(leaves, reads, start, end) for start, end in found})


def _row_hash(label, operand_count):
    state = 0
    for word in (label, *[0] * operand_count):
        product = ((state ^ word) + 1) * BASE & MASK
        state = product ^ (product >> 29)
    return state


def _costs(leaves, reads, kinds):
    until = [0] * (leaves + len(reads))
    for row, values in enumerate(reads):
        for value in values:
            until[value] = row + 1
    steps = [0] * (len(reads) + 1)
    for row, (kind, end) in enumerate(zip(kinds, until[leaves:])):
        if end:
            fuses = kind != LIBRARY and end == row + 2 and kinds[row + 1] != LIBRARY
            cost = 3 if kind == VIEW else 1 + fuses
            steps[row + 1] += cost
            steps[end] -= cost
    return list(itertools.accumulate(steps))


def _runs(hashes, windows):
    runs = set()
    for length in (1, 8, 64):
        last_seen, tried_until = {}, [0] * len(hashes)
        for here, window in enumerate(windows(length)):
            start = end = last_seen.get(window)
            last_seen[window] = here
            if start is None or start < tried_until[period := here - start]:
                continue
            while start and hashes[start - 1] == hashes[start - 1 + period]:
                start -= 1
            while end + period < len(hashes) and hashes[end] == hashes[end + period]:
                end += 1
            tried_until[period] = end
            if end - start >= period:
                runs.add((start, end + period, period))
    return sorted(runs)


def _candidates(runs, windows, kinds, costs):
    weights = list(itertools.accumulate((WEIGHTS[kind] for kind in kinds), initial=0))
    by_length = {}
    for start, end, period in runs:
        lightest = 14 if LIBRARY in kinds[start : start + period] else 48
        length = period * math.ceil(lightest / (weights[start + period] - weights[start]))
        if end - start >= 2 * length:
            by_length.setdefault(length, []).append((start, period))
    candidates = []
    for length, alike in by_length.items():
        hashes, starts_of = windows(length), {}
        for first, period in alike:
            cheapest = min(costs[first + length : first + length + period])
            for start in range(first, first + period):
                if hashes[start] not in starts_of:
                    starts = starts_of[hashes[start]] = []
                    weight = weights[start + length] - weights[start]
                    candidates.append((length, weight, costs[start + length] - cheapest, starts))
        for start, window in enumerate(hashes):
            if window in starts_of:
                starts_of[window].append(start)
    return candidates


def _choose(candidates):
    taken, queue = [], [(-math.inf, index) for index in range(len(candidates))]
    while queue:
        promised, index = heapq.heappop(queue)
        length, weight, excess, starts = candidates[index]
        free = []
        for start in starts:
            before = bisect.bisect_left(taken, (start + length,))
            if not (free and start < free[-1][1]) and not (before and taken[before - 1][1] > start):
                free.append((start, start + length))
        if (len(free) - 1) * weight <= 4 * len(free) + 8:
            continue
        merit = (len(free) - 1 - excess / 4) * weight / math.sqrt(weight / 128 + 128 / weight)
        if -merit > promised:
            heapq.heappush(queue, (-merit, index))
        else:
            taken = sorted(taken + free)
    return taken


def _wiring(leaves, reads, start, end):
    first, inputs = leaves + start, {}
    return tuple(
        tuple(v - first if v >= first else ~inputs.setdefault(v, len(inputs)) for v in values)
        for values in reads[start:end]
    )


def fx_module(leaves, labels, offsets, operands):
    """The same decoder as FX nodes, each with a fake tensor of its own."""
    import torch
    import torch.nn.functional as F
    from torch._subclasses import FakeTensor, FakeTensorMode

    from firesteel._compat.dynamo.nodes import module_without_code

    calls = {
        "add": (operator.add,),
        "attention": (F.scaled_dot_product_attention,),
        "linear": (F.linear, None),
        "mean": ("mean", -1, True),
        "mul": (operator.mul,),
        "pow": ("pow", 2),
        "reshape": ("reshape", 1, 8, -1),
        "silu": (F.silu,),
        "transpose": ("transpose", 1, 2),
        "view": ("view", (1, 8, -1, 8)),
    }
    graph, mode, cpu = torch.fx.Graph(), FakeTensorMode(), torch.device("cpu")
    nodes = [graph.placeholder(f"leaf_{leaf}") for leaf in range(leaves)]
    for label, (start, end) in zip(labels, itertools.pairwise(offsets)):
        target, *constants = calls.get(OPS[label], (OPS[label],))
        create = graph.call_method if isinstance(target, str) else graph.call_function
        nodes.append(create(target, (*(nodes[value] for value in operands[start:end]), *constants)))
    graph.output((nodes[-1],))
    for node in nodes:
        node.meta["example_value"] = FakeTensor(mode, torch.empty(8, 8, device="meta"), cpu)
    for weight in nodes[1 : leaves - 1]:
        weight.meta["example_value"]._is_param = True
    return module_without_code({}, graph), nodes


def from_fx_nodes(nodes, leaves):
    numbers = {node: leaf for leaf, node in enumerate(nodes[:leaves])}
    calls, examples, offsets, operands = read_nodes(type(nodes[0]), numbers, leaves, nodes[leaves:])
    names = [nodes[leaves + row].name.partition("_")[0] for row in examples]
    kinds = [KIND_OF.get(name.replace("scaled", "attention"), POINTWISE) for name in names]
    return in_rust(leaves, calls, offsets, operands, kinds)


def whole_analysis(gm, inputs):
    """All that the backend does before it compiles the first block."""
    from firesteel.blocks import boundary, flat, order, pieces, safety

    graph = flat.flatten(gm, order.arrange(gm))
    limits = safety.find_limits(graph, inputs)
    return pieces.cut(gm, graph, limits, boundary.Boundaries(graph, limits, inputs))


def timed(function, *args):
    """The least CPU time of three runs, and the result."""
    times = []
    for _ in range(3):
        start = time.process_time()
        result = function(*args)
        times.append(time.process_time() - start)
    return min(times), result


def time_and_memory(nodes):
    table = columns(nodes)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds, _ = timed(in_rust, *table)
    return seconds, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    count = parser.parse_args().nodes

    print("nodes in the table   µs a node   bytes a node")
    for nodes in (100_000, 300_000, 1_000_000):
        # A process each, since peak memory only rises.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            seconds, memory = pool.apply(time_and_memory, (nodes,))
        print(f"{nodes:18,} {1e6 * seconds / nodes:11.2f} {memory / nodes:14.0f}")

    leaves, *rest = columns(count)
    table = (leaves, *map(list, rest))
    rust, expected = timed(in_rust, *table)
    python, found = timed(in_python, *table)
    assert found == expected and len(found[0]) == len(table[1]) // len(LAYER)
    gm, nodes = fx_module(*table)
    crossing, found = timed(from_fx_nodes, nodes, leaves)
    assert found == expected
    analysis, pieces = timed(whole_analysis, gm, [x.meta["example_value"] for x in nodes[:leaves]])
    assert [(piece.start, piece.end) for piece in pieces] == expected[0]

    print(f"\n{len(nodes):,} nodes, {len(pieces):,} layers")
    for name, seconds in [
        ("Python, on the table", python),
        ("Rust, on the table", rust),
        ("Rust, from FX nodes", crossing),
        ("with safety checks and input metadata", analysis),
    ]:
        print(f"{name:38} {1e3 * seconds:8.1f} ms {1e6 * seconds / len(nodes):7.2f} µs a node")
    print(f"Rust is {python / rust:.0f} times as fast as Python.")


if __name__ == "__main__":
    main()

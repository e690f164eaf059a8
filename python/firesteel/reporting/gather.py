"""From a recording to a report."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from .._compat.ops.operators import operator_name, operator_path
from ..blocks.calls import call_name
from ..blocks.instances import Instance, difference
from ..graph.provenance import module_path
from ..profiling.places import main_module
from .findings import (
    BlockFinding,
    Collective,
    Cost,
    GraphBreak,
    Line,
    ModuleCost,
    Moment,
    Recomputed,
    Work,
)
from .recording import Observations
from .report import Report

# A block is compared with this many of those that are used most.
_USUAL_BLOCKS = 8
_REDISTRIBUTIONS = ("full_tensor", "prim_redistribute", "redistribute")


def gather(
    name: str,
    recording: Observations,
    compile_seconds: dict[str, float],
    breaks: Sequence[tuple[str, list[traceback.FrameSummary]]],
) -> Report:
    blocks = _blocks([instance for graph in recording.graphs for instance in graph])
    distinct_breaks = list(dict.fromkeys(_graph_break(*found) for found in breaks))
    report = Report(name, len(recording.graphs), compile_seconds, blocks, distinct_breaks)
    lists = {
        "kernel": report.kernels,
        "library": report.library_ops,
        "fallback": report.fallback_ops,
    }
    works: dict[Hashable, Work] = {}
    own: dict[str, ModuleCost] = defaultdict(ModuleCost)
    report.saved = recording.saved
    # A node counts once for each run of its program, in however many kernels it is computed.
    seen: dict[tuple[int, int, str], int] = {}
    for event in recording.events:
        program, step, costs, seconds = event.program, event.step, event.costs, event.seconds
        is_backward = program.role == "backward"
        origins = event.place.origins(program, step)
        modules = [origin.module for origin in origins.values()] or [event.place.module]
        module = main_module(modules)
        moved = costs.bytes_read + costs.bytes_written

        # A fused kernel's time and traffic are shared evenly among its ops.
        shares = [(path, Cost(0, moved / len(modules), seconds / len(modules))) for path in modules]
        for node, flops in costs.flops.items():
            shares.append((origins[node].module if node in origins else module, Cost(flops)))
        for path, share in shares:
            (own[path].backward if is_backward else own[path].forward).add(share)

        for node in event.recomputed:
            if (
                seen.setdefault((id(event.place), id(program), node), step.position)
                == step.position
            ):
                path = origins[node].module if node in origins else module
                op = program.nodes.get(node, (node,))[0]
                report.recomputed.append(Recomputed(path, op, costs.flops.get(node, 0)))

        if program.capture is not None and program.capture.obstacle:
            affected = report.uncaptured.setdefault(program.capture.obstacle, [])
            if event.place.module not in affected:
                affected.append(event.place.module)
        report.memory.append(Moment(event.memory, module, is_backward))
        if costs.kind == "collective":
            asked = any(map(_communicates, event.place.targets(program, step)))
            found = Collective(step.name, costs.bytes_read, module, is_backward, seconds, asked)
            report.collectives.append(found)
        if costs.kind not in lists:
            continue
        ops = [program.nodes.get(node, (node,))[0] for node in step.nodes]
        key = (costs.code or step.name, is_backward, *ops)
        if key not in works:
            works[key] = Work(step.name, is_backward, ops, costs.code)
            lists[costs.kind].append(works[key])
        work = works[key]
        work.launches += 1
        work.cost.add(Cost(sum(costs.flops.values()), moved, seconds))
        work.lines |= {Line(o.file, o.line, o.source): None for o in origins.values() if o.file}
        work.modules |= dict.fromkeys(modules)

    for path, cost in own.items():
        parts = path.split(".") if path else []
        for end in range(len(parts) + 1):
            report.modules.setdefault(".".join(parts[:end]), ModuleCost()).add(cost)
    for listed in lists.values():
        listed.sort(key=lambda work: -work.cost.seconds)
    return report


def _communicates(target: object) -> bool:
    """Tell whether communicating is what this call of the user's is for."""
    name = operator_name(target) if operator_path(target) else call_name(target)
    return name.startswith(("_c10d", "c10d", "_dtensor.")) or name in _REDISTRIBUTIONS


def _graph_break(message: str, stack: list[traceback.FrameSummary]) -> GraphBreak:
    """Shorten Dynamo's message, which has a headline, an explanation, and then hints."""
    lines = [line.strip() for line in message.strip().splitlines()]
    explanation = [line for line in lines[1:] if line.startswith("Explanation:")][:1]
    reason = ":".join([*lines[:1], *(line.partition(":")[2] for line in explanation)])
    if not stack:
        return GraphBreak(reason, "")
    return GraphBreak(reason, f"{stack[-1].filename}:{stack[-1].lineno}: {stack[-1].line}")


def _blocks(instances: list[Instance]) -> list[BlockFinding]:
    uses: dict[int, list[Instance]] = defaultdict(list)
    for instance in instances:
        uses[instance.block].append(instance)
    ranked = sorted(uses, key=lambda number: -len(uses[number]))
    ops = {number: Counter(op.text for op in uses[number][0].operations) for number in uses}
    blocks = []
    for rank, number in enumerate(ranked):
        own, first = ops[number], uses[number][0]
        likeness = {
            other: (own & ops[other]).total() / max((own | ops[other]).total(), 1)
            for other in ranked[: min(rank, _USUAL_BLOCKS)]
        }
        like = max(likeness, key=likeness.__getitem__, default=None)
        if like is not None and likeness[like] < 1 / 3:
            like = None
        differs = None if like is None else difference(uses[like][0], first)
        modules = [_module_of(instance) for instance in uses[number]]
        blocks.append(BlockFinding(number, len(first.operations), modules, like, differs))
    return sorted(blocks, key=lambda block: block.number)


def _module_of(instance: Instance) -> str:
    counts = Counter(op.module for op in instance.operations)
    return main_module([p for traced, n in counts.items() for p in [module_path(traced)] * n])

"""Chooses the sizes to trace at, so that the saved programs serve the ranges that were asked for.

One trace holds only under its conditions. Dynamo always adds that a size is not 1, and a model may
add more.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..runtime.expressions import Variable, apply, variables_of
from .contents import SizeRange, TensorInput, Varying
from .examples import Examples
from .loader import first_unmet
from .structure import places
from .tracing import Traced

log = logging.getLogger(__name__)

MOST_TRACES = 16
# Besides the ends of a range, the sizes at which it is checked.
_PROBES = sorted({*range(66), *(2**n + near for n in range(7, 15) for near in (-1, 0, 1))})

Sizes = dict[str, int]


def trace_ranges(examples: Examples, trace_at: Callable[[Sizes], Traced]) -> list[Traced]:
    """Traces at the example's sizes, and again wherever a probe finds no trace that holds."""
    ranges = examples.interface.ranges
    small = {allowed.name: _small_values(examples, allowed) for allowed in ranges}
    usual = {x.name: _usual_value(x, examples.sizes[x.name], small[x.name]) for x in ranges}

    def traced_at(sizes: Sizes) -> Traced:
        traced = trace_at(sizes)
        # Dynamo took these as constants, so none of its own conditions is about them.
        fixed = [name for name, size in sizes.items() if size in small[name]]
        own = [apply("eq", Variable(name), sizes[name]) for name in fixed]
        for name in [name for name in sizes if small[name] and name not in fixed]:
            own.append(apply("ge", Variable(name), max(small[name]) + 1))
        traced.conditions = list(dict.fromkeys([*own, *traced.conditions]))
        return traced

    traces = [first := traced_at(usual)]
    free = [x for x in ranges if usual[x.name] in small[x.name] or _varies(first, x, usual, small)]
    for allowed in ranges:
        is_fixed = allowed not in free and allowed.low != allowed.high
        if is_fixed and examples.kinds[allowed.name] != "auto":
            raise ValueError(
                f"dynamic_shapes lets {allowed.name} vary, but the model's code holds only if it "
                f"is {usual[allowed.name]}."
            )
    groups, given_up = _equal_sizes(first, free), set[str]()
    for sizes, names in _probes(examples, groups, usual, small):
        is_covered = any(first_unmet(x.conditions, sizes) is None for x in traces)
        if is_covered or (given_up.intersection(names) and sizes != examples.sizes):
            continue
        reason = f"the model has been traced {MOST_TRACES} times already"
        if len(traces) < MOST_TRACES or sizes == examples.sizes:
            try:
                traces.append(traced_at(sizes))
                continue
            except Exception as error:
                if sizes == examples.sizes:
                    raise
                reason = " ".join(str(error).splitlines()[:2])
        given_up.update(names)
        # Only a named size was promised over its whole range.
        is_named = all(examples.kinds[x] == "named" for x in sizes if sizes[x] != usual[x])
        level = logging.WARNING if is_named or len(traces) >= MOST_TRACES else logging.INFO
        log.log(level, "firesteel.save leaves out sizes such as %s: %s", sizes, reason)
        if len(traces) >= MOST_TRACES:
            break
    return traces


def _small_values(examples: Examples, allowed: SizeRange) -> list[int]:
    """Finds the values of a named size at which something that follows it is 0 or 1."""
    rules: list[object] = []
    for _, leaf in places(dict(examples.interface.arguments), ""):
        rules += leaf.sizes if isinstance(leaf, TensorInput) else [leaf]
    own = [x for x in rules if isinstance(x, Varying) and x.name == allowed.name]
    values = (value for value in (allowed.low, allowed.low + 1) if value in allowed)
    return [value for value in values if any(x.at({x.name: value}) < 2 for x in own)]


def _usual_value(allowed: SizeRange, example: int, small: Sequence[int]) -> int:
    if example not in small:
        return example
    # One that few models treat specially.
    return next((x for x in (max(small) + 6, allowed.high) if x and x in allowed), example)


def _varies(
    traced: Traced, allowed: SizeRange, usual: Sizes, small: Mapping[str, Sequence[int]]
) -> bool:
    name, value = allowed.name, usual[allowed.name]
    own = [x for x in traced.conditions if variables_of(x) == {name}]
    others = {*_PROBES, value - 1, value + 1, 2 * value} - {value, *small[name]}
    values = [other for other in others if other in allowed]
    return not values or any(first_unmet(own, {name: other}) is None for other in values)


def _equal_sizes(traced: Traced, ranges: Sequence[SizeRange]) -> list[list[SizeRange]]:
    """Groups the named sizes that the model needs to be equal."""
    groups, conditions = [[allowed] for allowed in ranges], set(traced.conditions)
    for a, b in itertools.permutations(ranges, 2):
        if apply("eq", Variable(a.name), Variable(b.name)) in conditions:
            joined = [x for group in groups if a in group or b in group for x in group]
            groups = [joined, *[group for group in groups if group[0] not in joined]]
    return groups


def _probes(
    examples: Examples,
    groups: Sequence[Sequence[SizeRange]],
    usual: Sizes,
    small: Mapping[str, Sequence[int]],
) -> Iterator[tuple[Sizes, list[str]]]:
    """Yields sizes, each with the names of those to probe no further if the model fails there."""

    def moved(sizes: Sizes, group: Sequence[SizeRange], value: int) -> Sizes:
        return sizes | {x.name: value for x in group if all(value in each for each in group)}

    yield examples.sizes, []
    corners = [usual]
    for count in range(1, len(groups) + 1):
        for chosen in itertools.combinations(groups, count):
            for values in itertools.product(*[small[group[0].name] for group in chosen]):
                sizes = usual
                for group, value in zip(chosen, values):
                    sizes = moved(sizes, group, value)
                corners.append(sizes)
                yield sizes, [f"small {group[0].name}" for group in chosen]
    for corner, group in itertools.product(corners, groups):
        first = group[0]
        if examples.kinds[first.name] == "named" and corner[first.name] not in small[first.name]:
            probed = {*_PROBES, first.low, min(first.high or 0, _PROBES[-1])}
            # Outwards from the example, so that a failure gives up on little.
            for value in sorted(probed, key=lambda x: abs(x - usual[first.name])):
                if value not in small[first.name]:
                    side = "above" if value > usual[first.name] else "below"
                    smalls = [f"small {name}" for name in corner if corner[name] in small[name]]
                    yield moved(corner, group, value), [f"{side} {first.name}", *smalls]

"""Orders cases so that a sweep which is cut short has tried as many lowerings as it could."""

import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from firesteel.lowering.ops import PLAIN_TENSORS, library, views
from firesteel.lowering.table import names_of
from tests.conformance.cases import ENTRIES, SHAPES

_OWN = PLAIN_TENSORS.keys() - {
    name
    for family in (library, views)
    for table in ("lowers", "lowers_any")
    for name in getattr(family, table, ())
}
_NEW_LOWERING, _SEEN_LOWERING, _NO_LOWERING = range(3)


def most_telling_first(cases):
    """Entries that reach a lowering come first, static before dynamic, each in all its dtypes."""
    seen, ranks = set(), {}
    for source, entry in dict.fromkeys((case.source, case.entry) for case in cases):
        rank = _SEEN_LOWERING
        if source == "op":
            used = _lowerings_used(ENTRIES[source][entry])
            rank = _NEW_LOWERING if used - seen else _SEEN_LOWERING if used else _NO_LOWERING
            seen |= used
        ranks[source, entry] = rank, len(ranks)

    def key(case):
        rank = ranks[case.source, case.entry]
        return rank[0] == _NO_LOWERING, case.shapes != SHAPES[0], rank

    yield from sorted(cases, key=key)


def _lowerings_used(info):
    """By its first sample, on the CPU."""
    dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64
    with warnings.catch_warnings(action="ignore"):
        try:
            sample = next(iter(info.sample_inputs("cpu", dtype)))
            with _OpNames() as called:
                info.op(sample.input, *sample.args, **sample.kwargs)
        except Exception:
            return set()
    return called.names & _OWN


class _OpNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.update(names_of(op))
        return op(*args, **(kwargs or {}))

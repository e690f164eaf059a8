"""What firesteel fails and `aot_eager` passes. One that starts to pass fails the sweep."""

from fnmatch import fnmatchcase
from typing import NamedTuple


class Excuse(NamedTuple):
    witness: int  # A sample that fails. Every sweep includes it.
    symptoms: tuple[str, ...]  # How an excused failure may begin.
    reason: str


# By a pattern of cases.
EXCEPTIONS = {
    "op/unique/*": Excuse(
        179,
        ("strides", "error: RuntimeError: firesteel got torch.int64"),
        "With `dim`, the result has the strides that torch traced, not ATen's. torch 2.11 also "
        "traces the wrong type for the inverse and the counts, and we raise.",
    ),
    "op/unique_consecutive/*": Excuse(
        186,
        ("strides", "error: RuntimeError: firesteel got"),
        "As `unique`. With a negative `dim` torch also traces the wrong shape, and we raise.",
    ),
}


def excuse_for(case):
    if "/lazy/" in str(case):
        return None
    matches = (excuse for pattern, excuse in EXCEPTIONS.items() if fnmatchcase(str(case), pattern))
    return next(matches, None)

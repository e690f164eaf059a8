"""Each file in cases/ shows one decision. `UPDATE_EXPECTED=1 pytest` rewrites the second halves."""

import os
from functools import partial
from pathlib import Path

import pytest

from firesteel import schedule
from firesteel.context.options import Options
from firesteel.ir.text import format_plan, parse_plan
from firesteel.ir.verify import verify_plan
from firesteel.targets.choice import targets_for

CASES = sorted(Path(__file__).with_name("cases").glob("*.txt"))
DIVIDER = "--- expect\n"


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    given, expected = path.read_text().split(DIVIDER)
    plan = parse_plan(given)
    for name in given.removeprefix("#").partition(":")[0].split():
        rewrite = getattr(schedule, name)
        if name in ("remove_copies", "plan_memory"):
            rewrite = partial(rewrite, donated=frozenset())
        if name == "split_long_rows":
            rewrite = partial(rewrite, targets=targets_for(Options()))
        if name in ("fuse_operands", "fuse_epilogues"):
            rewrite = partial(rewrite, targets=targets_for(Options(target="interpreter")))
        plan = rewrite(plan)
        verify_plan(plan)
    if os.environ.get("UPDATE_EXPECTED"):
        path.write_text(given + DIVIDER + (expected := format_plan(plan)))
    assert format_plan(plan) == expected

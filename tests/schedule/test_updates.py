"""Writes to parts of a tensor happen in place, however many there are."""

import random

import pytest
import torch

from firesteel import pipeline
from firesteel.ir.kernel import Kernel
from tests.support import assert_matches_eager, recorded_results

ROWS = 8


def rows(x):
    for at in range(1, ROWS):
        x[at] += x[at - 1] * 0.5


def columns_of_a_result(x):
    y = torch.zeros_like(x)
    for at in range(ROWS):
        y[:, at] = x[:, at].sin() + y[:, at - 1]
    return y


def rows_of_a_plane(x):
    for at in range(1, ROWS):
        x[1, at, 1:] = x[1, at - 1, :-1].cos()


def indexed_rows_of_a_plane(x):
    for at in range(1, ROWS):
        x[1].index_copy_(0, torch.tensor([at]), x[0, at : at + 1] * 2)


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (rows, 1),
        (columns_of_a_result, 1),
        (rows_of_a_plane, 1 / ROWS),
        (indexed_rows_of_a_plane, 1 / ROWS),
    ],
)
def test_the_work_is_that_of_the_parts_written(function, written, monkeypatch):
    plans = recorded_results(monkeypatch, pipeline, "schedule")
    x = torch.randn(ROWS, ROWS, 16)
    assert_matches_eager(function, x)
    points = [step.points for plan in plans for step in plan.steps if isinstance(step, Kernel)]
    assert sum(points) <= 3 * written * x.numel()


def test_an_input_with_gaps_is_updated_in_place(monkeypatch):
    plans = recorded_results(monkeypatch, pipeline, "schedule")
    assert_matches_eager(rows, torch.randn(ROWS, 32)[:, 3:19])
    assert max(step.points for step in plans[0].steps if isinstance(step, Kernel)) == 16


VIEWS = ["[0]", "[1]", "[-1]", "[:, 0]", "[:, 2]", "[..., 1]", ".transpose(0, 1)[2]"]
INNER = ["[1]", "[2]", "[:, 0]", "[:, 3]", ".diagonal()", ".t()[1]"]


def random_updates(choose):
    """Of planes and lines of three cubes, among reads of what they held before."""
    lines = ["def updates(x, y):", "z = x * 2", "seen = []"]
    for _ in range(6):
        depth = choose([[VIEWS], [VIEWS, INNER], [VIEWS, INNER]])
        a, b = (choose("xxyzz") + "".join(map(choose, depth)) for _ in "ab")
        forms = ["{a}.copy_({b} + 1)", "{a}.add_({b}.sin())", "{a}.copy_({b}.clone())"]
        forms += ["{a}[1:3] = {b}[:2] * 2", "{a}[torch.tensor([3, 0])] = {b}[:2] - 1"]
        forms += ["{a}.zero_()", "seen.append({a}.clone())", "seen.append({a} @ {b})"]
        forms += ["y = z.clone()", "{a}[...] += 1"]
        lines.append(choose(forms).format(a=a, b=b))
    lines.append(choose(["return seen, z", "return seen, z + y", "return seen, z[1], y"]))
    return "\n    ".join(lines)


@pytest.mark.parametrize("seed", range(8))
def test_random_updates(seed):
    source, names = random_updates(random.Random(seed).choice), {"torch": torch}
    print(source)
    exec(source, names)
    torch.manual_seed(seed)
    x, y = torch.randn(4, 4, 4), torch.randn(5, 4, 6)[1:, :, 1:5]
    assert_matches_eager(names["updates"], x, y, dynamic=seed % 8 == 7)

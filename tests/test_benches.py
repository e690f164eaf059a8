"""The benchmark harness's verdicts and bookkeeping. Nothing here is timed."""

import math

import pytest
import torch
from torch import nn

from benches.harness import command, page, suites
from benches.harness.results import Results
from firesteel._compat.dynamo.measuring import backend_clock
from firesteel.bench import probes
from firesteel.bench.contenders import _repeated_layers

ONES = torch.ones(100)


@pytest.mark.parametrize(
    ("ours", "eager", "right"),
    [
        (ONES + 1e-6, ONES, True),
        (ONES * 1.01, ONES, False),
        (ONES * math.nan, ONES, False),
        (ONES * math.inf, ONES * math.inf, True),
        (ONES, ONES * math.inf, False),
        (ONES[:1], ONES, False),
        (ONES.double(), ONES, False),
        (ONES.long() * 10_000 + 1, ONES.long() * 10_000, False),
    ],
)
def test_outputs_are_judged_against_eager(ours, eager, right):
    assert probes.compare(([ours], []), ([eager], []))["right"] is right


def test_a_missing_gradient_is_wrong():
    assert not probes.compare(([ONES], [None]), ([ONES], [ONES]))["right"]


def test_peak_memory_is_the_most_held_at_once():
    def step():
        for _ in range(3):
            held = [torch.empty(1000), torch.empty(500)]
            del held

    assert probes.peak_bytes(step) == 6000


def test_the_backend_clock_sees_a_backward_that_compiles_late():
    x = torch.ones(3, requires_grad=True)
    with backend_clock() as seconds:
        torch.compile(lambda x: x.sin(), backend="aot_eager")(x).sum().backward()
    assert len(seconds) == 2


def test_per_layer_compiles_the_layers_inside_stages():
    def layer():
        return nn.Sequential(nn.Linear(1, 1), nn.ReLU())

    layers = [layer() for _ in range(4)]
    stages = nn.ModuleList([nn.Sequential(*layers[:2]), nn.Sequential(*layers[2:])])
    assert list(_repeated_layers(nn.Sequential(nn.Identity(), stages))) == layers


@pytest.fixture
def results(tmp_path):
    """Made-up figures for the Llama's inference."""
    results = Results(tmp_path)
    fine = {"right": True, "difference": 0.0}
    for model in ("llama", "llama-8"):
        for contender, seconds in (("inductor", 50.0), ("firesteel", 2.0)):
            record = {"backend": seconds, "first_call": seconds + 1, **fine}
            results.put(f"{model}/inference/{contender}/cold", record)
    times = {"eager": 3.0, "inductor": 2.0, "firesteel": 1.0}
    runs = {name: {"seconds": [s, s], "peak_bytes": 1, **fine} for name, s in times.items()}
    results.put("llama/inference/run", {"runs": runs})
    return results


def still_to_take(results, capsys, *arguments):
    selection = ["--models", "llama", "--modes", "inference", "--results", str(results.folder)]
    assert command.main([*arguments, *selection, "--dry-run"]) == 0
    return {line.removeprefix("llama/inference/") for line in capsys.readouterr().out.split()}


def test_a_run_takes_only_what_is_missing(results, capsys):
    assert still_to_take(results, capsys, "pretrained") == set()
    assert still_to_take(results, capsys, "depth") == {"firesteel.compile/cold"}
    assert still_to_take(results, capsys, "pretrained", "--redo", "firesteel") == {
        "firesteel/cold",
        *(f"{name}/run" for name in ("eager", *suites.MAIN)),
    }


def test_a_wrong_result_voids_its_row(results):
    assert "25.0x" in page.section("compile", results)
    results.records["llama/inference/firesteel/cold"]["right"] = False
    for suite in ("compile", "speed"):
        text = page.section(suite, results)
        assert "| llama, inference | void" in text
        assert "0x" not in text


def test_only_the_marked_part_of_the_page_is_rewritten(results, tmp_path):
    path = tmp_path / "page.md"
    path.write_text(f"before\n{page.START}\nstale\n{page.END}\nafter\n")
    page.rewrite(path, Results(results.folder))
    text = path.read_text()
    assert text.startswith(f"before\n{page.START}") and text.endswith(f"{page.END}\nafter\n")
    assert "25.0x" in text and "stale" not in text
    assert sorted(plot.name for plot in (tmp_path / "plots").iterdir()) == [
        "depth.png",
        "speed.png",
    ]

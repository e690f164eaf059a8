"""The sweep notices what it claims to."""

import json
import os
import time

import pytest
import torch

import firesteel
from tests.conformance import __main__ as command
from tests.conformance.cases import Case
from tests.conformance.compare import differences
from tests.conformance.judge import judge
from tests.conformance.order import most_telling_first
from tests.conformance.report import complaint
from tests.conformance.workers import survive

SINE = Case("op", "sin", "float32")


@pytest.mark.parametrize(
    ("op", "wrong", "where"),
    [("sin", lambda x: x.sin() + 1e-3, "result"), ("cos", lambda x: -x.cos(), "gradient")],
)
def test_a_wrong_lowering_is_our_failure(op, wrong, where):
    with firesteel.register_lowering(getattr(torch.ops.aten, op).default, wrong):
        verdict = judge(SINE, limit=1)
    assert f"values: {where} 0" in complaint(verdict)


def test_what_dynamo_cannot_trace_is_not_our_failure():
    assert judge(Case("op", "equal", "float32"), limit=1).outcome == "torch fails"


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda x: x.double(), "type"),
        (lambda x: x[:1].clone(), "shape"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x, "aliasing"),
        (lambda x: x * 1.001, "values"),
    ],
)
def test_each_kind_of_difference_is_seen(change, kind):
    x = torch.ones(2, 3)
    want = {"result 0": x.clone(), "input 0": x}
    assert kind in differences({"result 0": change(x), "input 0": x}, want, lambda: {})


def test_being_nearer_to_float64_than_eager_is_no_failure():
    def run(value):
        return {"result 0": torch.tensor([value])}

    assert not differences(run(1.0), run(1.001), lambda: run(1.0))
    assert differences(run(1.01), run(1.001), lambda: run(1.0))


def test_a_wrong_value_is_our_failure_though_aot_eager_has_it_too(monkeypatch):
    monkeypatch.setattr("tests.conformance.judge._problems", lambda *_: {"values": "wrong"})
    assert judge(SINE, limit=1).outcome == "failed"


def test_a_crash_or_a_hang_costs_one_job():
    def work(job):
        if job == "crash":
            os._exit(3)
        time.sleep(60 if job == "hang" else 0)
        return job.upper()

    assert list(survive(work, ["a", "crash", "b"], timeout=60)) == [
        ("a", "A", None),
        ("crash", None, "crashed with status 3"),
        ("b", "B", None),
    ]
    assert list(survive(work, ["hang"], timeout=0.1)) == [("hang", None, "no answer in 0.1 s")]


def test_a_worker_that_raises_is_replaced():
    state = []

    def work(job):
        if job == "spoil" or state:
            state.append(job)
            raise RuntimeError("device-side assert")
        return job

    spoilt, after = survive(work, ["spoil", "next"], timeout=60)
    assert "device-side assert" in spoilt[2]
    assert after == ("next", "next", None)


def test_jobs_go_round_a_busy_worker_and_end_at_the_deadline():
    answers = survive(time.sleep, [60, 0, 0], timeout=60, workers=2)
    assert [next(answers), next(answers)] == [(0, None, None)] * 2
    answers.close()
    assert list(survive(time.sleep, [60], timeout=60, deadline=time.monotonic() + 0.1)) == []


def test_a_spawned_worker_answers():
    assert list(survive(abs, [-1], timeout=60, method="spawn")) == [(-1, 1, None)]


def test_entries_with_lowerings_come_first_in_every_dtype():
    cases = [
        Case("op", entry, dtype, shapes)
        for shapes in ("static", "dynamic")
        for dtype in ("float32", "bfloat16")
        for entry in ("topk", "sin")
    ]
    assert [(case.entry, case.shapes) for case in most_telling_first(cases)] == [
        (entry, shapes)
        for entry in ("sin", "topk")
        for shapes in ("static", "static", "dynamic", "dynamic")
    ]


def test_shards_divide_the_cases():
    shards = [command.selected(command.parse(["--shard", f"{k}/3"])) for k in (1, 2, 3)]
    assert sorted(case for shard in shards for case in shard) == sorted(
        command.selected(command.parse([]))
    )


def test_resuming_runs_only_what_has_not_passed(tmp_path, monkeypatch):
    results, swept = tmp_path / "results.jsonl", []
    lines = [
        {"case": "op/sin/float32/static/llvm", "passed": 1},
        {"case": "op/cos/float32/static/llvm", "failures": {"0": "values"}},
    ]
    results.write_text("".join(json.dumps(line) + "\n" for line in lines))
    monkeypatch.setattr(command, "sweep", lambda cases, args: swept.extend(cases))
    options = ["--dtype", "float32", "--shapes", "static", "--results", str(results), "--resume"]
    assert command.main(["sin", "cos", "tan", *options]) == 1
    assert {case.entry for case in swept} == {"cos", "tan"}

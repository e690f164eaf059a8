"""A sample of `make zoo`, and that its judge can tell a wrong result."""

import json

import pytest
import torch

from tests.regions.support import Block, rows, stack
from tests.zoo.__main__ import main
from tests.zoo.judge import Verdict, compare, differences, judge
from tests.zoo.report import exception

SAMPLE = ["transformers/qwen3", "timm/mlp_mixer", "diffusers/PixArtTransformer2DModel"]


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_it_matches_eager_and_its_layers_share(name):
    verdict = judge(name)
    assert exception(verdict) is None and verdict.shares


def verdict_on(model):
    verdict = Verdict("own/model")
    compare(verdict, model, {"x": rows()})
    return verdict


def test_a_wrong_result_fails():
    model = Block(lambda block, x: block.linear(x) + torch.compiler.is_dynamo_compiling())
    assert exception(verdict_on(model)).startswith("failed: result 0: off by")


def test_a_gradient_that_is_wrong_for_every_input_fails():
    def body(block, x):
        y = block.linear(x)
        return y + (y - y.detach()) * torch.compiler.is_dynamo_compiling()

    assert exception(verdict_on(Block(body))).startswith("failed: gradient linear.weight: off by")


def test_a_wrong_gradient_fails_and_rounding_does_not():
    exact = {"gradient 0": torch.ones(3), "gradient 1": torch.zeros(3)}
    rounded = {name: x + 1e-7 for name, x in exact.items()}
    assert not dict(differences(rounded, exact, lambda: exact))
    for wrong in (torch.full((3,), 0.01), torch.full((3,), torch.nan), torch.zeros(1), None):
        found = dict(differences(exact | {"gradient 1": wrong}, rounded, lambda: exact))
        assert list(found) == ["gradient 1"]


def test_layers_that_are_traced_one_by_one_do_not_share():
    def counting(block, x):
        block.calls += 1
        return block.linear(x)

    verdict = verdict_on(stack(counting, calls=0))
    assert (verdict.outcome, verdict.repeats, verdict.shares) == ("matches", 4, False)
    assert "changes Python state" in exception(verdict)


def test_a_sweep_goes_on_from_its_results(tmp_path, monkeypatch):
    swept = []
    monkeypatch.setattr("tests.zoo.__main__.sweep", lambda models, _: swept.append(set(models)))
    done = [{"model": "timm/convnext"}, {"model": "timm/convit", "failure": "wrong"}]
    (tmp_path / "results").write_text("\n".join(map(json.dumps, done)))
    argv = ["timm/conv*", "--library", "timm", "--results", str(tmp_path / "results")]
    assert main(argv) == main([*argv, "--again", "failed"]) == 1
    assert swept == [{"timm/convmixer"}, {"timm/convmixer", "timm/convit"}]

"""`firesteel bench`. Nothing here depends on how long anything takes."""

import json
import math

import pytest
import torch
import transformers
from torch import nn

from firesteel.bench import job, workloads
from firesteel.bench.report import Comparison, Measured
from firesteel.cli import main

NETS = """
import torch
from torch import nn

def build():
    layers = nn.Linear(8, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2)
    return nn.Sequential(*layers), torch.randn(4, 8)
"""


@pytest.mark.slow
def test_it_measures_a_model_of_the_users_own(tmp_path, cache_dir, monkeypatch, capsys):
    (tmp_path / "nets.py").write_text(NETS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    files = "--json", "out.json", "--html", "out.html"
    status = main(["bench", "nets:build", "--train", "--device=cpu", "--rounds=2", *files])
    table, progress = capsys.readouterr()
    assert status == 0, progress
    assert "Compiling with firesteel.compile" in progress
    assert all(label in table for label in ("call, warm", "±", "peak memory", "difference"))
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["model"], saved["mode"]) == ("nets:build", "training")
    for name in ("firesteel", "firesteel.compile"):
        cold, warm, run = (saved["contenders"][name][part] for part in ("cold", "warm", "run"))
        assert cold["counts"]["cache_misses"] > 0 == warm["counts"]["cache_misses"]
        assert run["difference"] < 1e-5 and run["peak_bytes"] > 0 and len(run["seconds"]) == 2
    assert (tmp_path / "out.html").read_text().count('class="plot"') == 4
    assert not cache_dir.exists()


@pytest.mark.slow
def test_it_says_why_a_model_cannot_be_built(capsys):
    assert main(["bench", "no_such_module:build"]) == 1
    assert "Cannot measure no_such_module:build: ModuleNotFoundError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [[], ["nets.py"], ["hf:"], ["a:b", "--rounds=0"], ["a:b", "--json=no/such/file"]]
)
def test_bad_arguments_are_refused_before_any_work(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert "usage: firesteel bench" in capsys.readouterr().err


def hf_models():
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    small["intermediate_size"] = 8
    text = {"vocab_size": 20, "max_position_embeddings": 16, **small}
    t5 = transformers.T5Config(vocab_size=20, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=2)
    return [
        (transformers.LlamaForCausalLM, transformers.LlamaConfig(**text), (1, 16, 20)),
        (transformers.T5ForConditionalGeneration, t5, (1, 128, 20)),
        (transformers.ViTModel, transformers.ViTConfig(image_size=32, **small), (4, 5, 8)),
    ]


@pytest.mark.parametrize(("architecture", "config", "shape"), hf_models())
def test_a_hugging_face_model_gets_inputs_of_its_kind(architecture, config, shape, tmp_path):
    architecture(config).save_pretrained(tmp_path)
    workload = workloads.load(f"hf:{tmp_path}", True, "cpu")
    assert type(workload.model) is architecture
    (loss, first, *_), gradients = workload.finished(workload.run(workload.model), True)
    assert (loss.dim(), first.shape) == (0, shape)
    assert gradients[0].any()


def test_a_timm_model_gets_images_of_its_size():
    workload = workloads.load("timm:test_resnet", False, "cpu")
    assert workload.run(lambda images: images)[0].shape == (4, 3, 160, 160)


def test_a_function_has_to_return_a_module_and_its_inputs():
    with pytest.raises(TypeError, match="a module and its inputs"):
        workloads.load("torch.nn:Identity", False, "cpu")


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


@pytest.mark.parametrize(
    ("layer", "scale", "expected"),
    [(nn.Dropout(), 1, (0, True)), (nn.Dropout(), 2, (1, False)), (Noise(), 1, (None, True))],
)
def test_random_numbers_are_kept_out_of_the_comparison(layer, scale, expected, monkeypatch):
    monkeypatch.setattr(job, "prepare", lambda _, model: lambda x: model(x) * scale)
    workload = workloads.Workload(layer, lambda call: [call(torch.ones(64))])
    found = job.ModelJob(workload, False, "eager", "cpu").first_call()
    assert (found["difference"], found["right"]) == expected
    assert layer.training


@pytest.fixture
def comparison():
    """Made-up figures: one contender is right, one is wrong and one has failed."""

    def measured(seconds, difference):
        verdict = {"difference": difference, "right": difference == 0}
        first = {"first_call": 5.0, "backend": 1.0, "counts": {"graphs": 1}, **verdict}
        return Measured(first, first, {"peak_bytes": 1000, "seconds": [seconds] * 3, **verdict})

    found = {"eager": measured(3, 0), "a": measured(2, 0), "b": measured(1, math.nan)}
    found["c"] = Measured(error="<script>")
    return Comparison("<b>:f", "inference", {"device": "a CPU"}, found)


def test_the_times_of_a_wrong_result_are_void(comparison):
    rows = {label: [cell.text for cell in cells] for label, cells in comparison.rows().items()}
    assert rows["speed"] == ["1.00x", "1.50x", "void", ""]
    assert rows["difference"] == ["", "0.0e+00", "nan, WRONG", ""]
    assert comparison.problems() == ["b gives a wrong result.", "c failed: <script>"]


def test_the_files_hold_text_as_text_and_only_standard_json(comparison):
    page = comparison.as_page()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>:f" not in page
    saved = json.loads(comparison.as_json(), parse_constant=pytest.fail)
    assert saved["contenders"]["b"]["run"]["difference"] == "NaN"

"""A script that was written for Inductor runs as it is."""

import logging
import subprocess
import sys

import pytest
import torch
from torch._inductor import config

import firesteel
from firesteel.backend import _options


def drop(x):
    return torch.nn.functional.dropout(x, 0.5)


def draws_as_eager(**keywords):
    torch.compiler.reset()
    results = []
    for function in (drop, torch.compile(drop, backend="firesteel", **keywords)):
        torch.manual_seed(0)
        results.append(function(torch.ones(64)))
    return torch.equal(*results)


def test_fallback_random_gives_eagers_numbers():
    assert not draws_as_eager()
    assert draws_as_eager(options={"fallback_random": True})
    with config.patch(fallback_random=True):
        assert draws_as_eager()
        assert not draws_as_eager(options={"fallback_random": False})
        assert not draws_as_eager(options={"eager_random": False})


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        (None, {"triton.cudagraphs": True}, "reduce-overhead"),
        (None, {"max-autotune": True}, "max-autotune-no-cudagraphs"),
        (None, {"max_autotune": True, "triton.cudagraphs": True}, "max-autotune"),
        (None, {"triton.cudagraphs": False}, "default"),
        ("lite", {"max_autotune": True}, "lite"),
    ],
)
def test_some_options_choose_a_mode(mode, options, expected):
    assert _options(mode, options).mode == expected


def test_options_that_only_tune_inductor_are_logged_and_passed_over(caplog, monkeypatch):
    log = logging.getLogger("firesteel._compat.inductor")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    options = {"epilogue_fusion": True, "shape_padding": True, "freezing": True}
    with caplog.at_level(logging.INFO, log.name):
        assert _options(None, options) == _options(None, {"freeze": True})
    assert caplog.messages[0].endswith(": epilogue_fusion, shape_padding")
    assert torch.compile(lambda x: x + 1, backend="firesteel", options=options)(torch.ones(())) == 2
    assert firesteel.stats().graphs == 1


def test_a_misspelt_option_is_an_error():
    with pytest.raises(ValueError, match="no option 'epilog_fusion'"):
        torch.compile(drop, backend="firesteel", options={"epilog_fusion": True})(torch.ones(2))


TRAINER = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
)
rows = [{"input_ids": x, "labels": x} for x in torch.arange(32).view(4, 8)]

def losses(**settings):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    args = transformers.TrainingArguments(
        "out", max_steps=3, logging_steps=1, learning_rate=0.01, report_to=[], save_strategy="no",
        use_cpu=True, **settings
    )
    trainer = transformers.Trainer(model=model, args=args, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

ours = losses(torch_compile_backend="firesteel")
assert firesteel.stats().graphs
torch.compiler.set_stance("force_eager")
torch.testing.assert_close(ours, losses(), rtol=0, atol=1e-3)
"""


@pytest.mark.slow
def test_trainer_takes_the_backends_name(tmp_path):
    subprocess.run([sys.executable, "-c", "import firesteel" + TRAINER], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_accelerate_takes_it_when_it_was_imported_first():
    script = """
import accelerate, firesteel, torch
accelerator = accelerate.Accelerator(cpu=True, dynamo_backend="firesteel")
accelerator.prepare(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()))(torch.ones(2))
assert firesteel.stats().graphs == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)

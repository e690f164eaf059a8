"""What `explain` says of memory, beside what a real step does."""

import pytest
import torch
import transformers

import firesteel
from firesteel.bench.probes import peak_bytes
from firesteel.graph.losses import chunks


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=2)
    tokens = torch.randint(2048, (2, 192))
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return transformers.LlamaForCausalLM(config), inputs


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"drop_logits": True}, {"memory_budget": 0.4}])
def test_the_peak_is_within_a_tenth_of_the_measured_one(monkeypatch, options):
    monkeypatch.setattr(chunks, "FEWEST_LOGITS", 1)
    model, inputs = llama()
    compiled = firesteel.compile(model, options=options)

    def step():
        results = compiled(**inputs)
        results.loss.backward()
        model.zero_grad()

    step()
    report = firesteel.explain(compiled, **inputs)
    assert report.peak.bytes == pytest.approx(peak_bytes(step), rel=0.1)
    assert any(x.flops for x in report.recomputed) == ("memory_budget" in options)


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 32), torch.nn.Linear(32, 4)

    def forward(self, x):
        return self.down(self.up(x).sin())


@pytest.mark.parametrize("as_function", [False, True])
def test_what_is_saved_and_recomputed_is_listed_by_module(tmp_path, as_function):
    model, x = torch.nn.Sequential(Pair(), Pair()), torch.randn(8, 4)
    usual = firesteel.explain(model, x)
    sizes = sorted((saved.module, saved.op, saved.bytes) for saved in usual.saved)
    assert ("1.up", "aten.addmm.default", 1024) in sizes and usual.saved_bytes == 4 * 1024 + 128
    assert not any(x.flops for x in usual.recomputed)

    call = (lambda x: model(x)) if as_function else model
    tight = torch.compile(call, backend="firesteel", options={"memory_budget": 200})
    report = firesteel.explain(tight, x)
    products = [x.module.removeprefix("model.") for x in report.recomputed if x.flops]
    assert report.saved_bytes <= 200 and {"0.up", "1.up"} <= {*products}
    report.save(tmp_path / "page.html")
    for text in (repr(report), (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert "Recomputed in backward" in text and "{0-1}.up" in text
    assert "Saved for backward: 4.12 KiB" in repr(usual)

"""Returned logits are the only tensor of their size, and with `drop_logits` there is none."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import firesteel
from firesteel.bench.probes import peak_bytes
from tests.support import compiled

ROWS, CLASSES = 1024, 2048
LOGIT_BYTES = 4 * ROWS * CLASSES


def head(x, weight, labels):
    hidden = x.tanh()
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels), logits, hidden


def operands():
    torch.manual_seed(0)
    floats = [torch.randn(size, 8, requires_grad=True) for size in (ROWS, CLASSES)]
    return *floats, torch.arange(ROWS)


@pytest.mark.parametrize("drop, whole", [(False, 1), (True, 0)])
def test_the_peak_of_a_step(drop, whole):
    ours, args = compiled(head, drop_logits=drop), operands()

    def step(fn):
        loss, logits, hidden = fn(*args)
        return logits, (loss, hidden, torch.autograd.grad(loss, args[:2]))

    (logits, rest), (eager_logits, expected) = step(ours), step(head)
    torch.testing.assert_close((logits, rest), (None if drop else eager_logits, expected))
    assert whole <= peak_bytes(lambda: step(ours)) / LOGIT_BYTES < whole + 0.3


def test_logits_stay_without_gradients_and_ahead_of_a_graph_break():
    def broken(*args):
        loss, logits, _ = head(*args)
        torch._dynamo.graph_break()
        return loss, logits.argmax(1)

    args, settings = operands(), {"backend": "firesteel", "options": {"drop_logits": True}}
    torch.testing.assert_close(torch.compile(broken, **settings)(*args), broken(*args))
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(head, **settings)(*args), head(*args))


@pytest.mark.slow
def test_a_hugging_face_model_gives_none():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.Gemma2ForCausalLM(
        transformers.Gemma2Config(vocab_size=CLASSES, **sizes, **heads)
    )
    tokens = torch.randint(CLASSES, (8, ROWS // 8))
    inputs = {"input_ids": tokens, "labels": tokens, "num_items_in_batch": torch.tensor(999)}
    ours = firesteel.compile(model, options={"drop_logits": True})(**inputs)
    assert ours.logits is None and "aten.addmm_.default" in firesteel.stats().library_ops
    found = [
        (x["loss"], torch.autograd.grad(x.loss, [*model.parameters()]))
        for x in (ours, model(**inputs))
    ]
    torch.testing.assert_close(*found)

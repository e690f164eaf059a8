"""What a stored frame covers. Forgetting all that is in memory stands for a new process."""

import logging
import sys

import pytest
import torch
import transformers
from torch import nn

import firesteel
from tests.regions.support import WIDTH, assert_same_step, rows, stack

WAYS_IN = {
    "backend": lambda model, **settings: model.compile(backend="firesteel", **settings) or model,
    "compile": firesteel.compile,
}
SEEN = []


def forget():
    torch.compiler.reset()
    firesteel.reset()


def frames():
    return firesteel.stats().frames_traced, firesteel.stats().frames_loaded


def assert_loaded(session, count=1):
    """Run it twice, and the second time with no trace."""
    for expected in ((count, 0), (0, count)):
        forget()
        session()
        assert frames() == expected
    assert firesteel.stats().cache_misses == 0 and "aot_autograd" not in firesteel.stats().seconds


@pytest.fixture(autouse=True)
def reasons(caplog):
    with caplog.at_level(logging.DEBUG, "firesteel.frames"):
        yield


@pytest.mark.parametrize("way", WAYS_IN)
def test_training(way):
    def session():
        model = stack()
        assert_same_step(WAYS_IN[way](model, fullgraph=True), stack(), rows())
        assert (firesteel.stats().blocks, firesteel.stats().graphs) == (5, 1)

    assert_loaded(session)


@pytest.mark.parametrize("dynamic, count", [(True, 1), (None, 2), (False, 3)])
@torch.no_grad()
def test_sizes_become_dynamic_as_they_did(dynamic, count):
    def session():
        model = stack()
        compiled = torch.compile(model, backend="firesteel", dynamic=dynamic)
        for size in (3, 5, 7):
            torch.testing.assert_close(compiled(rows(size)), model(rows(size)))

    assert_loaded(session, count)


@torch.no_grad()
def test_a_loaded_frame_tells_dynamo_the_size_that_it_saw():
    model = stack()
    torch.compile(model, backend="firesteel")(rows(3))
    forget()
    compiled = torch.compile(model, backend="firesteel")
    for size in (3, 5, 7, 9):
        torch.testing.assert_close(compiled(rows(size)), model(rows(size)))
    assert frames() == (1, 1)


@torch.no_grad()
def test_a_size_outside_the_stored_guards_is_traced():
    def branching(x):
        return x + 1 if x.shape[0] > 4 else x - 1

    for size, expected in [(5, (1, 0)), (9, (0, 1)), (3, (1, 0))]:
        forget()
        compiled = torch.compile(branching, backend="firesteel", dynamic=True)
        torch.testing.assert_close(compiled(rows(size)), branching(rows(size)))
        assert frames() == expected


def broken(x, scale):
    with torch.no_grad():
        x = x.sin()
        torch._dynamo.graph_break()
        SEEN.append(x + scale)
    if x.sum() > 0:
        return (lambda: x * scale)()
    return x - scale


def test_graph_breaks_and_side_effects():
    def session():
        SEEN.clear()
        x = rows().abs()
        torch.testing.assert_close(torch.compile(broken, backend="firesteel")(x, 2), broken(x, 2))
        torch.testing.assert_close(*SEEN)

    assert_loaded(session, 3)
    # The other branch is traced, from code that was loaded.
    x = -rows().abs()
    torch.testing.assert_close(torch.compile(broken, backend="firesteel")(x, 2), broken(x, 2))


@pytest.mark.parametrize("way", WAYS_IN)
@torch.no_grad()
def test_later_calls_are_guarded_as_after_a_trace(way):
    def session():
        nonlocal model, compiled
        model = stack(lambda block, x: block.linear(x) * block.scale, scale=2.0)
        compiled = WAYS_IN[way](model)
        compiled(rows())

    model = compiled = None
    assert_loaded(session)
    model.layers[2].scale = 3.0
    torch.testing.assert_close(compiled(rows()), model.forward(rows()))
    model.layers[0].linear.register_forward_hook(lambda *args: args[2] + 1)
    torch.testing.assert_close(compiled(rows()), model.forward(rows()))


def test_inputs_that_have_come_to_overlap():
    def update(x, y):
        x.add_(1)
        return y * 2

    torch.compile(update, backend="firesteel")(torch.zeros(3), torch.zeros(3))
    for fresh in (False, True):
        forget()
        compiled = torch.compile(update, backend="firesteel")
        if not fresh:
            compiled(torch.zeros(3), torch.zeros(3))
            assert frames() == (0, 1)
        ours, eager = torch.zeros(4), torch.zeros(4)
        torch.testing.assert_close(compiled(ours[1:], ours[:3]), update(eager[1:], eager[:3]))


@torch.no_grad()
def test_frozen_weights_are_the_present_ones():
    def session():
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).eval()
        compiled = firesteel.compile(model, options={"freeze": True})
        torch.testing.assert_close(compiled(rows()), model(rows()))

    assert_loaded(session)


@pytest.mark.slow
@pytest.mark.parametrize("cache, count", [("dynamic", 3), ("static", 2)])
def test_generate(cache, count):
    def session():
        config = transformers.LlamaConfig(
            vocab_size=99, hidden_size=32, intermediate_size=32, num_hidden_layers=3,
            num_attention_heads=2, eos_token_id=None, pad_token_id=0,
        )  # fmt: skip
        model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(1, 99, (1, 5))
        settings = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache}
        expected = model.generate(tokens, **settings)
        assert torch.equal(firesteel.compile(model).generate(tokens, **settings), expected)

    assert_loaded(session, count)


def test_another_version_of_a_library_is_a_miss(monkeypatch, caplog):
    layer = transformers.activations.NewGELUActivation()
    for version in ("98", "99"):
        forget()
        monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
        torch.compile(layer, backend="firesteel")(rows())
        torch.compile(lambda x: layer(x) + 1, backend="firesteel")(rows())
        assert frames() == (2, 0)
    assert "transformers.activations(99)" in caplog.text


def test_the_log_says_what_differs(caplog):
    for scale in (2.5, 3.5):
        forget()
        torch.compile(lambda x, by: x * by, backend="firesteel")(rows(), scale)
    assert "L['by'] was 2.5 and is 3.5" in caplog.text


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda x, key: x + id(key), "keeps the result of id"),
        (lambda x, key: OPAQUE(x), "one of its blocks is not stored"),
    ],
)
def test_what_cannot_be_described_is_not_stored(function, reason, caplog):
    for _ in range(2):
        forget()
        torch.compile(function, backend="firesteel")(rows().long(), nn.Identity())
        assert frames() == (1, 0)
    assert reason in caplog.text


def test_an_address_is_that_of_this_process():
    def session():
        key = nn.Identity()
        _, address = torch.compile(lambda x: (x + 1, id(key)), backend="firesteel")(rows())
        SEEN.append(key)  # So that the next has another address.
        assert address == id(key)

    assert_loaded(session)


OPAQUE = torch.compiler.allow_in_graph(lambda x: x + 1)


def test_a_damaged_entry_is_a_miss(cache_dir, monkeypatch):
    torch.compile(torch.sin, backend="firesteel")(rows())
    forget()
    monkeypatch.setattr("firesteel.cache.Store.read", lambda *_: iter([b"\x80\x05nonsense"]))
    torch.testing.assert_close(torch.compile(torch.sin, backend="firesteel")(rows()), rows().sin())
    assert frames() == (1, 0)


def test_the_profiler_names_the_layers_of_a_loaded_frame():
    def session():
        compiled = firesteel.compile(stack())
        compiled(rows())
        with torch.profiler.profile() as profile:
            compiled(rows())
        assert any("layers.3" in event.name for event in profile.events())

    assert_loaded(session)

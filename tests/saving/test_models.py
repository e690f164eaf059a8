"""Saved models give eager's results, whatever they take, hold and return."""

import copy
import dataclasses
import gc
import os
import random
import subprocess
import sys
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firesteel
from firesteel._compat.machine import runnable_instruction_sets
from firesteel.errors import CompileError
from tests.saving.support import assert_alike, saved, stack

Pair = namedtuple("Pair", ["a", "b"])


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def test_a_repeated_layer_is_traced_and_stored_once(path):
    sizes, x = [], torch.randn(2, 16)
    for depth in (2, 6):
        firesteel.reset()
        model = stack(depth)
        assert_alike(saved(model, path, x), model, x)
        stats = firesteel.stats()
        assert stats.blocks >= depth and stats.unique_blocks <= 2
        sizes.append(path.stat().st_size - sum(p.nbytes for p in model.parameters()))
    assert sizes[1] - sizes[0] < 4 * 1500


def test_arguments_and_results_nest(path):
    def function(pair, batch, *rest, table, name="sum", unused=None):
        total = pair.a + pair.b[0] * batch.x * batch.scale + rest[0] + table["k"]
        return {"pair": Pair(total, [pair.a, 3]), name: Batch(total.sum(), 0.5), "none": None}

    a, b, c, d, e = torch.randn(5, 4)
    args = Pair(a, [b]), Batch(c, 2.0), d
    loaded = saved(function, path, *args, kwargs={"table": {"k": e}})
    got = loaded((e, [d]), {"x": c, "scale": 2.0}, b, table={"k": a}, unused=None)
    total = e + d * c * 2 + b + a
    want = {"pair": (total, [e, 3]), "sum": {"x": total.sum(), "scale": 0.5}, "none": None}
    torch.testing.assert_close(got, want)


def test_an_argument_may_go_by_position_or_by_name(path):
    x, y = torch.randn(2, 3)
    loaded = saved(lambda x, y, z=2: x - y * z, path, x, x, kwargs={"z": 2})
    for got in (loaded(x, y), loaded(y=y, x=x), loaded(x, y, 2)):
        torch.testing.assert_close(got, x - 2 * y)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos() * 2, (x,))


def loop(x):
    def step(i, x):
        return i + 1, x * 1.5

    return torch.while_loop(lambda i, x: i < 3, step, (torch.zeros((), dtype=torch.int64), x))


FUNCTIONS = {
    "nothing": lambda x: x,
    "views": lambda x: (x.t(), x[1], (x + 1).view(-1)[2:], x.shape[0], x.shape),
    "fallbacks": lambda x: (x.sort(1)[1], torch.linalg.inv(x @ x.T + torch.eye(3)), x.cummax(0)[0]),
    "complex": lambda x: torch.fft.rfft(x) * (1 + 2j),
    "data_sizes": lambda x: (x[x > 0] * 2, x.nonzero(), (x > 0).sum().item()),
    "literals": lambda x: x.masked_fill(x > 0, -torch.inf) + torch.tensor([1.0, 2, 3, 4]),
    "types": lambda x: (x.bfloat16() * 2, x.double() @ x.double().T, x > 0, (x * 9).long()),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "item": lambda x: x * x.sum().item(),
    "branch": branch,
    "loop": loop,
    "built_in": torch.tanh,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_function_gives_eagers_results(function, path):
    x = torch.randn(3, 4)
    loaded = saved(function, path, torch.ones(3, 4))
    for given in (x, -x):
        assert_alike(loaded, function, given)


def test_random_ops_follow_the_seed(path):
    loaded, x = saved(lambda x: F.dropout(x) + torch.rand(64), path, torch.ones(64)), torch.ones(64)
    torch.manual_seed(0)
    first, second = loaded(x), loaded(x)
    torch.manual_seed(0)
    assert torch.equal(loaded(x), first) and not torch.equal(first, second)


def test_any_strides_and_any_mode_of_the_caller_work(path):
    model = nn.Sequential(nn.Linear(4, 4).double(), nn.Unflatten(1, (2, 2)))
    loaded = saved(lambda x: model(x.double()).float() @ x[:2, :2], path, torch.randn(4, 4))
    wide = torch.randn(9, 8, requires_grad=True)
    for x in (
        wide[:4, :4].T,
        wide[1::2, ::2],
        wide[0, :4].expand(4, 4),
        wide.view(-1)[3:19].view(4, 4),
    ):
        want = (model(x.double()).float() @ x[:2, :2]).detach()
        for mode in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")):
            with mode:
                got = loaded(x)
            torch.testing.assert_close(got, want)
            assert not got.requires_grad


def test_an_argument_is_updated_in_place(path):
    loaded = saved(lambda x, y: x.add_(y).sum(), path, example := torch.ones(3, 3), example)
    assert (example == 1).all()
    for x in (torch.zeros(3, 3), torch.zeros(3, 6)[:, ::2].T):
        y = torch.randn(3, 3)
        torch.testing.assert_close((loaded(x, y), x), (y.sum(), y))
    with pytest.raises(ValueError, match="updates x in place"):
        loaded(example, example.T)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4, 2))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        before = self.last
        self.cache.index_copy_(0, self.count[None] % 4, x[None])
        self.count += 1
        self.last = (self.last * 2).cos() + x
        return self.cache.sum(0), self.count.clone(), before


def test_buffers_belong_to_the_loaded_object(path):
    model, inputs = Stateful(), torch.randn(6, 2)
    loaded, written = saved(model, path, inputs[0]), path.read_bytes()
    assert not any(buffer.any() for buffer in model.buffers())
    for each in (loaded, firesteel.load(path)):
        eager = copy.deepcopy(model)
        for x in inputs:
            assert_alike(each, eager, x)
    assert path.read_bytes() == written


def test_the_number_in_a_0d_tensor_is_read_in_each_call(path):
    def function(x, n):
        return x[: n.item()] * 2, x.index_select(0, n)

    loaded = saved(function, path, torch.ones(4), torch.tensor(2))
    for n in (0, 1, 3):
        assert_alike(loaded, function, torch.randn(4), torch.tensor(n))


def test_a_recurrent_layer_can_be_saved(path):
    model, x = nn.LSTM(4, 5).eval(), torch.randn(3, 2, 4)
    assert_alike(saved(model, path, x), model, x)


def test_threads_may_call_at_once(path):
    model, inputs = stack(2, 64), torch.randn(32, 300, 64).unbind()
    loaded = saved(model, path, inputs[0])
    with ThreadPoolExecutor(4) as pool, torch.no_grad():
        torch.testing.assert_close([*pool.map(loaded, inputs)], [*map(model, inputs)])
        counting = saved(Stateful(), path, torch.ones(2))
        counts = [int(count) for _, count, _ in pool.map(counting, torch.ones(200, 2))]
    assert sorted(counts) == [*range(1, 201)]


def test_tied_weights_are_stored_once(path):
    model = nn.Sequential(nn.Embedding(4000, 16), nn.Linear(16, 4000, bias=False))
    model[1].weight, model.unused = model[0].weight, nn.Parameter(torch.ones(9999))
    model[0].register_forward_hook(lambda *given: given[-1] + model[0].weight[7:9].sum(0))
    tokens = torch.tensor([[1, 3999]])
    loaded = saved(model, path, tokens)
    assert_alike(loaded, model, tokens)
    assert path.stat().st_size < 1.1 * model[0].weight.nbytes
    with pytest.raises(IndexError):
        loaded(tokens + 1)


class Quantised(torch.Tensor):
    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, strides=codes.stride())

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):  # torch 2.11 prints it while tracing, when it has no elements.
        return "Quantised()"

    def __tensor_flatten__(self):
        return ["scale", "codes"], None

    @staticmethod
    def __tensor_unflatten__(inner, *layout):
        return Quantised(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return Quantised(args[0].codes, args[0].scale)
        return op(*[x.codes * x.scale if isinstance(x, cls) else x for x in args], **kwargs or {})


def test_a_weight_that_wraps_tensors_is_stored_as_those(path):
    weight = Quantised(torch.randint(9, (256, 256), dtype=torch.int8), torch.rand(256))
    x = torch.randn(2, 256)
    assert_alike(saved(lambda x: x @ weight, path, x), lambda x: x @ weight, x)
    assert path.stat().st_size < 1.3 * weight.codes.nbytes
    with pytest.raises(CompileError, match="subclass that is no weight"):
        saved(lambda x: (x, weight.detach()), path, x)


def convolutions():
    layers = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(2)]
    model = nn.Sequential(layers[0], nn.BatchNorm2d(64), nn.ReLU(), layers[1], nn.MaxPool2d(2))
    model[1].running_mean.normal_()
    return model.eval()


@pytest.mark.slow
def test_each_instruction_set_runs_on_one_copy_of_the_weights(path, monkeypatch):
    model, x = convolutions(), torch.randn(2, 64, 16, 16)
    names = runnable_instruction_sets()
    saved(model, path, x, instruction_sets=list(dict.fromkeys([*names, "avx512", "neon"])))
    assert path.stat().st_size < 1.4 * sum(p.nbytes for p in model.parameters())
    for name in names:
        monkeypatch.setattr("firesteel.saving.loader.runnable_instruction_sets", lambda: [name])  # noqa: B023
        assert_alike(firesteel.load(path), model, x)


def test_a_file_for_another_machine_says_so(path):
    other = "sse2" if "neon" in runnable_instruction_sets() else "neon"
    with pytest.raises(RuntimeError, match=f"holds code for {other}, and this machine is"):
        saved(lambda x: x + 1, path, torch.ones(2), instruction_sets=[other])


@pytest.mark.slow
def test_a_baseline_process_needs_no_compiler_and_no_model(path, tmp_path):
    model, x = stack(), torch.randn(5, 16)
    firesteel.save(model, path, (x,), dynamic_shapes=({0: Dim("n", min=2)},))
    torch.save((x[:3], model(x[:3]).detach()), tmp_path / "pair")
    script = """
import sys, torch, firesteel
x, want = torch.load(sys.argv[2])
got = firesteel.load(sys.argv[1])(x)
assert torch.allclose(got, want, atol=1e-5)
assert not {"torch._dynamo", "sympy", "llvmlite", "triton", "tests"} & sys.modules.keys()
"""
    command = [sys.executable, "-c", script, path, tmp_path / "pair"]
    subprocess.run(command, check=True, env={**os.environ, "ATEN_CPU_CAPABILITY": "default"})


def test_a_compiled_model_and_a_method_can_be_saved(path):
    model, x = stack(2), torch.randn(2, 16)
    for given in (firesteel.compile(model), torch.compile(model), model.forward):
        assert_alike(saved(given, path, x), model, x)


def test_saving_keeps_nothing_alive(path):
    model = stack(2)
    loaded = saved(model, path, torch.ones(2, 16))
    weights = [weakref.ref(x) for x in (loaded, *model.parameters())]
    del model, loaded
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_the_model_is_not_run_where_dynamo_is_off(path):
    model = Stateful()
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(CompileError, match="switched off"),
    ):
        saved(model, path, torch.ones(2))
    assert model.count == 0


def test_a_custom_op_is_called_by_name(path):
    with torch.library._scoped_library("saving_test", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        loaded = saved(lambda x: torch.ops.saving_test.twice(x) + 1, path, torch.ones(2))
        assert loaded(torch.ones(2)).tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"saving_test\.twice\.default, which is not registered"):
        firesteel.load(path)


def test_the_profiler_sees_the_kernels(path):
    loaded = saved(lambda x: x.softmax(0), path, torch.ones(4))
    with torch.profiler.profile() as profile:
        loaded(torch.ones(4))
    assert any(event.name.startswith("fused_softmax") for event in profile.events())


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x])
        return self.seen.sum()


LOG = []


@pytest.mark.parametrize(
    "model, message",
    [
        (lambda x: x + 1 if x.sum() > 0 else x, "(?s)one graph.*test_models.py"),
        (lambda x: print(x) or x + 1, "one graph"),
        (Counting(), "side effect: the model changes model.calls"),
        (lambda x: LOG.append(x + 1) or x, "side effect: the model changes LOG"),
        (lambda x: x + random.random(), "Python's random"),
        (Growing(), r"buffer model.seen to keep .* from float32\[1\] to float32\[3\]"),
        (lambda x: {x + 1}, "cannot save result, a set"),
        (lambda x: x.unsqueeze_(0), "a change of an input's shape"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(model, message, path):
    with pytest.raises(CompileError, match=message):
        saved(model, path, torch.ones(2))
    assert not LOG and not getattr(model, "calls", 0) and not any(path.parent.iterdir())


def test_a_change_to_an_argument_is_refused(path):
    with pytest.raises(CompileError, match=r"changes args\[0\]"):
        saved(lambda items: items.pop() + 1, path, [torch.ones(2)])


def test_the_order_of_keys_is_checked_where_the_model_reads_it(path):
    a, b = torch.randn(2, 3)
    loaded = saved(lambda d: d["a"] - d["b"], path, {"a": a, "b": b})
    assert torch.equal(loaded({"b": b, "a": a}), a - b)
    loaded = saved(lambda d: torch.cat([*d.values()]), path, {"a": a, "b": b})
    with pytest.raises(ValueError, match="keys in the order"):
        loaded({"b": b, "a": a})


@pytest.mark.slow
def test_a_hugging_face_model_returns_dicts_and_tuples(path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    tokens, shapes = torch.randint(50, (1, 9)), {"input_ids": {1: Dim("length", max=64)}}
    loaded = saved(model.eval(), path, kwargs={"input_ids": tokens}, shapes=shapes)
    for length in (1, 5):
        got, want = loaded(input_ids=tokens[:, :length]), model(tokens[:, :length])
        torch.testing.assert_close(got["logits"], want.logits)
        layers = tuple((layer.keys, layer.values) for layer in want.past_key_values.layers)
        torch.testing.assert_close([*got.values()][1], layers)


@pytest.mark.slow
def test_a_static_cache_carries_over_from_call_to_call(path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes)
    model, cache = (
        transformers.LlamaForCausalLM(config).eval(),
        transformers.StaticCache(config, 16),
    )
    cache.early_initialization(1, 2, 16, torch.float32, torch.device("cpu"))

    def step(tokens):
        return model(tokens, past_key_values=cache).logits

    tokens = torch.randint(50, (1, 7))
    loaded = saved(step, path, tokens, shapes=({1: Dim("length", max=8)},))
    parts = [loaded(part) for part in tokens.split([5, 1, 1], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), model(tokens).logits)


def test_the_baseline_takes_its_weights_from_panels_that_are_not_full(path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(4, 70, 3), nn.Flatten(), nn.Linear(280, 70)).eval()
    x = torch.randn(3, 4, 4, 4).to(memory_format=torch.channels_last)
    firesteel.save(model, path, (x,))
    for name in (runnable_instruction_sets()[0], runnable_instruction_sets()[-1]):
        monkeypatch.setattr(
            "firesteel.saving.loader.runnable_instruction_sets", lambda name=name: [name]
        )
        torch.testing.assert_close(firesteel.load(path)(x), model(x).detach())

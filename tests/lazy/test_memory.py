"""Memory that is shared: with NumPy and DLPack, through an address, or between an op's operands."""

import copy
import ctypes
import io
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.dlpack import to_dlpack

import firesteel
from firesteel import pipeline
from firesteel.lazy import materialize, metrics, sync, to_lazy


def outcome(program, x):
    try:
        return [materialize(y).tolist() for y in program(x)]
    except RuntimeError as error:
        return str(error)


def assert_same_outcome(program):
    x = torch.arange(9.0).view(3, 3)
    assert outcome(program, to_lazy(x) + 1) == outcome(program, x + 1)


@pytest.mark.parametrize("share", [torch.from_dlpack, copy.copy, lambda x: x.numpy()])
def test_writes_pass_both_ways_while_an_array_lives(share):
    def program(x):
        row, seen = x[1], [x * 1]
        sync()
        array, twin = share(x[1:]), copy.deepcopy(x)
        for value in (20, 30):
            array[0, 0] = value
            seen += [row * 1]
        x.mul_(2)
        seen += [torch.tensor(array.tolist())]
        del array
        for value in (40, 50):
            share(x)[1, 1] = value
            seen += [row * 1]
        return *seen, twin, x.add_(1)

    assert_same_outcome(program)
    assert set(metrics().fallbacks) - {"aten.is_pinned.default"} == {"aten.mul_.Tensor"}


def test_an_address_stays_valid_and_updates_are_still_recorded():
    x = to_lazy(torch.zeros(3)) + 1
    sync()
    memory = (ctypes.c_float * 3).from_address(x.data_ptr())
    assert x[1:].data_ptr() - 4 == x.untyped_storage().data_ptr() == ctypes.addressof(memory)
    for step in (2, 3):
        memory[0] = 10
        before = x * 1
        x.add_(1)
        sync()
        assert (list(memory), before.tolist()) == ([11, step, step], [10, step - 1, step - 1])
    assert not metrics().fallbacks


def test_saved_views_still_share_memory():
    x, file = to_lazy(torch.zeros(2)) + 1, io.BytesIO()
    torch.save([x, x[1:]], file)
    whole, part = torch.load(io.BytesIO(file.getvalue()))
    part.add_(1)
    assert whole.tolist() == [1, 2]


def test_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, n_positions=4)
    model = to_lazy(transformers.GPT2LMHeadModel(config))
    with torch.no_grad():
        model.lm_head.weight.add_(1)
    model.save_pretrained(tmp_path)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), materialize(model).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("read", [to_dlpack, torch._C.TensorBase.data_ptr])
def test_native_code_is_told_what_to_call(read):
    with pytest.raises(RuntimeError, match="materialize"):
        read(to_lazy(torch.ones(2)))


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x.mul_(x.t()),
        lambda x: x.sub_(x[0]),
        lambda x: x[1:].copy_(x[:-1]),
        lambda x: x[:, 1:].add_(x[:, :-1]),
        lambda x: torch.neg(x[1:], out=x[:-1]),
        lambda x: torch.gather(x, 0, torch.zeros(3, 3, dtype=torch.int64), out=x),
        lambda x: x.index_put_((torch.tensor([2, 1, 0]),), x),
        lambda x: torch._foreach_add_([x[1:]], [x[:-1]]),
        lambda x: x.apply_(abs),
    ],
)
def test_an_overlapping_update_raises_or_runs_as_in_eager(update):
    assert_same_outcome(lambda x: (update(x), x)[1:])


def test_updates_that_only_seem_to_overlap_are_recorded():
    def program(x):
        x[:, 0] += x[:, 1]
        return [x.mul_(x)]

    assert_same_outcome(program)
    assert not metrics().fallbacks


def test_dynamo_waits_for_a_lazy_compile(monkeypatch):
    def try_dynamos_lock():
        lock = torch._dynamo.convert_frame.compile_lock
        acquired.append(lock.acquire(blocking=False) and not lock.release())

    def compile_beside_a_thread(graph, job, compile_graph=pipeline.compile_graph):
        thread = threading.Thread(target=try_dynamos_lock)
        thread.start()
        thread.join()
        return compile_graph(graph, job)

    acquired = []
    monkeypatch.setattr(pipeline, "compile_graph", compile_beside_a_thread)
    assert (to_lazy(torch.ones(2)) * 2).tolist() == [2, 2]
    assert acquired == [False] and firesteel.stats().graphs == 1

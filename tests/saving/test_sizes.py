"""Sizes that vary, and arguments that do not fit."""

import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim

import firesteel
from tests.saving.support import assert_alike, saved, stack


@pytest.mark.slow
def test_named_sizes_hold_from_one_up(path):
    model = stack(2)
    shapes = ({0: Dim("batch"), 1: Dim("length", max=40)},)
    loaded = saved(model, path, torch.randn(1, 16, 16), shapes=shapes)
    for batch, length in itertools.product((1, 2, 16), (1, 3, 40)):
        assert_alike(loaded, model, torch.randn(batch, length, 16))
    for length in (0, 41):
        with pytest.raises(ValueError, match=f"length {length}, .* has to be from 1 to 40"):
            loaded(torch.ones(2, length, 16))


def test_code_that_depends_on_a_size_is_traced_for_each_side(path):
    def function(x):
        return (x * 2 if len(x) > 10 else x - 1).squeeze()

    loaded = saved(function, path, torch.ones(4), shapes={"x": [Dim("n")]})
    for n in (1, 2, 10, 11, 5000):
        assert_alike(loaded, function, torch.randn(n))


def test_a_size_that_no_trace_holds_for_is_refused(path, caplog):
    def function(x):
        return x + torch.arange(8.0)[: len(x)]

    loaded = saved(function, path, torch.ones(4), shapes=([Dim("n", min=2)],))
    assert "leaves out sizes such as {'n': 9}" in caplog.text
    assert_alike(loaded, function, torch.randn(8))
    with pytest.raises(ValueError, match="n=9 are outside the saved range"):
        loaded(torch.ones(9))


def test_sizes_may_follow_each_other(path):
    def function(x, y):
        return x[1:].view(-1, 2) * y[:, None], y.shape[0] * 3

    n = Dim("n", min=2)
    loaded = saved(function, path, torch.ones(7), torch.ones(3), shapes=([2 * n + 1], [n]))
    assert_alike(loaded, function, torch.randn(11), torch.randn(5))
    for x, y in ((11, 4), (10, 5)):
        with pytest.raises(ValueError, match="has to have the shape of float32"):
            loaded(torch.ones(x), torch.ones(y))


def test_automatic_sizes_are_as_free_as_the_model_lets_them_be(path):
    def function(x, y):
        return (x + y) @ torch.ones(3, 2)

    auto = [Dim.AUTO, Dim.AUTO]
    loaded = saved(function, path, torch.ones(4, 3), torch.ones(4, 3), shapes=(auto, auto))
    assert firesteel.stats().graphs == 2
    for n in (1, 9):
        assert_alike(loaded, function, torch.randn(n, 3), torch.randn(n, 3))
    for x, y in (((5, 3), (6, 3)), ((5, 4), (5, 4))):
        with pytest.raises(ValueError, match="outside the saved range"):
            loaded(torch.ones(x), torch.ones(y))


def test_a_size_may_be_zero_if_the_examples_is(path):
    def function(past, x):
        joined = torch.cat([past, x])
        return joined, len(joined) / 2, len(past) > 1, joined.sum().item(), joined.double().sum()

    shapes = ([Dim("past", max=9)], None)
    loaded = saved(function, path, torch.ones(0), torch.ones(1), shapes=shapes)
    for n in (0, 1, 9):
        assert_alike(loaded, function, torch.randn(n), torch.randn(1))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(2, 2))

    def forward(self, x, y):
        last, self.last = self.last, y.T
        rows, shape = x.size(0), x.shape
        views = x.T, x.mT, x.data, x.real, x.H, x, last.T
        return {"sizes": [shape, shape[0], shape[:1], rows, x.size(), x.T.stride()], "views": views}


def test_attributes_of_an_argument_are_those_of_each_call(path):
    model = Remembering()
    loaded = saved(model, path, torch.ones(4, 2), torch.ones(2, 2), shapes=([Dim.AUTO] * 2, None))
    for shape in ((3, 5), (7, 2)):
        assert_alike(loaded, model, torch.randn(shape), torch.randn(2, 2))


def test_an_integer_may_vary(path):
    def function(x, count):
        return x.repeat(count) + count, count

    loaded = saved(function, path, torch.ones(2), 3, shapes=(None, Dim.DYNAMIC))
    for count in (0, 1, 7):
        assert_alike(loaded, function, torch.randn(2), count)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack(2)
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x, *, scale):
        with torch.no_grad():
            self.total += x.sum(0)
        return {"y": self.layers(x) * scale + self.total}


def test_an_exported_program_keeps_its_ranges(path):
    model, n = Scaled(), Dim("n", min=3, max=9)
    kwargs, shapes = {"scale": torch.ones(4, 1)}, {"x": {0: n}, "scale": {0: n}}
    program = torch.export.export(model, (torch.ones(4, 16),), kwargs, dynamic_shapes=shapes)
    loaded = saved(program, path)
    for size in (3, 9):
        assert_alike(loaded, model, torch.randn(size, 16), scale=torch.randn(size, 1))
    with pytest.raises(ValueError, match="from 3 to 9"):
        loaded(torch.ones(10, 16), scale=torch.ones(10, 1))


X = torch.ones(2, 3)


def test_a_wrong_argument_gets_an_error_that_names_it(path):
    loaded = saved(lambda x, items, flag=False: x * items[0], path, X, [X, 2.0], True)
    freed = X.clone()
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2, 3)
    for x, error, message in [
        (X.double(), TypeError, "x has to have the dtype torch.float32, not torch.float64"),
        (X.T, ValueError, r"shape of float32\[2, 3\], not float32\[3, 2\]"),
        (X[None], ValueError, "x has to have the shape"),
        (X.to("meta"), ValueError, "device cpu, not meta"),
        (X.to_sparse(), TypeError, "dense"),
        (fake, TypeError, "dense"),
        (X.numpy(), TypeError, "not ndarray"),
        (freed, RuntimeError, "has been freed"),
    ]:
        with pytest.raises(error, match=message):
            loaded(x, [X, 2.0], True)
    for args, kwargs, error, message in [
        ((X, [X, 2.0]), {}, TypeError, "flag is missing"),
        ((X, [X, 2.0], True, 1), {}, TypeError, "4 positional"),
        ((X, [X, 2.0], True), {"x": X}, TypeError, "two values for x"),
        ((X, [X, 2.0], True), {"y": X}, TypeError, "got y too"),
        ((X, [X], True), {}, TypeError, "items has to be a list of 2"),
        ((X, [X, 2.5], True), {}, ValueError, r"items\[1\] was saved as the constant 2.0"),
        ((X, [X, 2.0], X), {}, TypeError, "cannot be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            loaded(*args, **kwargs)


@pytest.mark.parametrize(
    "given, error, message",
    [
        ({"args": X}, TypeError, "tuple of args"),
        ({"args": (X, X)}, TypeError, "cannot call the model so"),
        ({"args": (object(),)}, TypeError, "cannot take input, a object"),
        ({"model": 3}, TypeError, "not int"),
        ({"dynamic_shapes": {"y": None}}, ValueError, r"parts are \['input'\]"),
        ({"dynamic_shapes": ({2: Dim("n")},)}, ValueError, r"parts are \[0, 1\]"),
        ({"dynamic_shapes": ({0: "n"},)}, TypeError, "not a torch.export.Dim"),
        ({"dynamic_shapes": ({0: Dim("n", min=3)},)}, ValueError, "at least 3"),
        ({"dynamic_shapes": ([Dim("n")] * 2,)}, ValueError, "n is 2 elsewhere"),
        ({"dynamic_shapes": ({1: Dim("n")},)}, ValueError, "holds only if it is 3"),
        ({"options": {"instruction_sets": "avx2"}}, ValueError, "is a list of"),
        ({"options": {"fast": True}}, ValueError, "no option 'fast'"),
        ({"options": {"check_kernels": True}}, ValueError, "cannot use"),
    ],
)
def test_save_refuses_what_makes_no_sense(given, error, message, path):
    with pytest.raises(error, match=message):
        firesteel.save(**{"model": nn.Linear(3, 3), "path": path, "args": (X,), **given})

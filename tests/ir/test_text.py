import pytest
import torch
from hypothesis import given

from firesteel._core.index import bounds
from firesteel.ir.plan import Allocate, Call, Let, Ref, Release, reads, writes
from firesteel.ir.text import format_kernel, format_plan, parse_kernel, parse_plan
from firesteel.ir.verify import verify_plan
from firesteel.runtime.expressions import Variable, apply
from tests.ir.kernels import BY_NAME
from tests.ir.random_kernels import random_cases, seeded

PLAN = """\
s0 = symbol(2, None, hint=8)
x = input(f32, [s0, 4])
w = constant(f32, [4, 4], [1, 4])
a = temporary(f32, [s0, 4])
b = temporary(i32, [s0, 4])
r = result(torch.complex64, [s0], device="cuda:1", storage=x)
define(w, opaque("f32[4, 4]"))
inputs(s0, x)
allocate(a)
library(torch.ops.aten.mm.out(x, w, **{"out": a}), op="aten.mm", writes=[a], origins=["mm"])
k = let(truediv(float(s0), 2))
with kernel("cpu", origins=["mul", "sum"]), outer(i0=s0), inner(j0=4):
    v0 = load(f32, a[4*i0 + j0])
    v1 = scalar(k)
    v2 = cast(f32, v1)
    v3 = const(f32, 0.1)
    v4 = fma(v0, v2, v3)
    store(x[4*i0 + j0], v4)
allocate(b, reuses=a)
(r, (_, n)) = fallback(opaque("f")(view(x, [s0], [4], 1, dtype=i32), [2*s0, -inf, None], \
(torch.int8,), device("cpu"), ref(k), "it's \\"so\\""), op="f", pure=False)
release(b, x)
outputs(r, ref(n), s0 + 1, None)
"""


CONTRACTIONS = """\
x = input(f32, [2, 3, 5, 5])
f = input(f32, [4, 3, 2, 2])
q = input(i8, [8, 20])
b = input(f32, [4])
y = temporary(f32, [2, 4, 2, 5], [40, 1, 20, 4])
w = temporary(f32, [8, 20])
s = temporary(f32, [4, 8])
z = temporary(f32, [4, 8])
inputs(x, f, q, b)
contraction(y, x, f, bias=b, window=([2, 1], [0, 1], [1, 2], 1), origins=["convolution"])
with contraction(s, view(y, [4, 20], [20, 1], 0), view(w, [20, 8], [1, 20], 0), keeps_result=False):
    with formula("cpu"), outer(i0=160):
        v0 = load(i8, q[i0])
        v1 = cast(f32, v0)
        store(w[i0], v1)
    with epilogue("cpu", origins=["neg"]), outer(i0=32):
        v0 = load(f32, s[i0])
        v1 = neg(v0)
        store(z[i0], v1)
outputs(z)
"""


def assert_round_trips(kernel):
    text = format_kernel(kernel)
    assert parse_kernel(text) == kernel, text


def test_every_kernel_of_the_table_round_trips():
    for case in BY_NAME.values():
        assert_round_trips(case.kernel)


@seeded(40)
@given(random_cases())
def test_random_kernels_round_trip(case):
    assert_round_trips(case.kernel)


def test_a_plan_round_trips():
    plan = parse_plan(PLAN)
    verify_plan(plan)
    assert format_plan(plan) == PLAN
    allocate, call, let, _, reuse, fallback, release = plan.steps
    assert (allocate, reuse, release) == (Allocate("a"), Allocate("b", "a"), Release(("b", "x")))
    assert let == Let("k", apply("truediv", apply("float", Variable("s0")), 2))
    assert isinstance(call, Call) and call.target is torch.ops.aten.mm.out
    assert call.kwargs == {"out": plan.buffers["a"].view()}
    assert fallback.results == ("r", (None, "n")) and fallback.args[4] == Ref("k")
    assert bounds(plan.buffers["x"].sizes[0]) == (2, None) and plan.hints == {"s0": 8}


def test_contractions_round_trip():
    plan = parse_plan(CONTRACTIONS)
    verify_plan(plan)
    assert format_plan(plan) == CONTRACTIONS
    convolution, product = plan.steps
    assert (convolution.op, product.op) == ("aten.convolution.default", "aten.mm.default")
    assert (reads(product), writes(product)) == ({"y", "q"}, {"z"})


def test_handwritten_text_nests_and_takes_numbers():
    kernel = parse_kernel(
        "with kernel(), outer(i=3):\n x = load(i8, a[i])\n store(b[i], sub(2, x))"
    )
    assert format_kernel(kernel).splitlines()[1:] == [
        "    v0 = load(i8, a[i])",
        "    v1 = const(i8, 2)",
        "    v2 = sub(v1, v0)",
        "    store(b[i], v2)",
    ]


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("with kernel():\n    store(p[0], x)", "line 2: expected a value that is defined above"),
        ("with kernel():\n    x = index(i0)", "line 2: expected an index"),
        ("with kernel():\n    x = frobnicate(1)", "expected an instruction"),
        ("import os", "expected a declaration or a step"),
        ("glue(torch.load('file'))", "expected a dtype"),
        ("outputs(print('run'))", "expected an index"),
        ("allocate(a, reuse=b)", "no keyword `reuse`"),
    ],
)
def test_mistakes_are_named(text, complaint):
    with pytest.raises(SyntaxError, match=complaint):
        parse_plan(text)

import dataclasses
import re

import pytest
import torch

from firesteel._core.index import var
from firesteel.ir.kernel import Access, Instr
from firesteel.ir.text import parse_plan
from firesteel.ir.verify import InvalidIR, verify_kernel, verify_plan
from tests.ir.kernels import BY_NAME, case
from tests.ir.test_text import CONTRACTIONS


def kernel_of(body):
    return case("bad", "outer(i0=4), inner(j0=8)", f"x = load(f32, p0[i0])\n{body}").kernel


def test_the_table_is_well_formed():
    for each in BY_NAME.values():
        verify_kernel(each.kernel)


@pytest.mark.parametrize(
    "body, complaint",
    [
        ("add(x, index(i0))", "v2 = add(v0, v1): its operands are"),
        ("add(x)", "its operands are"),
        ("shl(x, x)", "shl does not take torch.float32"),
        ("neg(cast(f16, x))", "neg does not take torch.float16"),
        ("cast(f64, cast(f16, x))", "by way of float32"),
        ("bitcast(i64, x)", "another width"),
        ("where(x, x, x)", "its operands are"),
        ("load(f32, p1[i0], x)", "its operands are"),
        ("reduce(x, 'sub')", "a reduce cannot combine with sub"),
        ("scan(x, 'bit_or')", "bit_or does not take"),
        ("scatter(p1[i0], x, combine='div')", "a scatter cannot combine with div"),
        ("check(eq(x, x), print, 'no')", "print is not a built-in exception"),
        ("bind(x, 3)", "its operands are"),
        ("bind(index(i0), i0)", "an extent holds no var"),
        ("load(i32, p0[i0])", "p0 is also accessed as torch.float32"),
        ("store(p0[i0 + 1], x)", "store(p0[i0 + 1], v0): p0 is loaded and stored at different"),
        ("scatter(p0[i0], x)", "p0 is both loaded and scattered to"),
        ("neg(store(p1[i0], x))", "v1 is a store, which has no value"),
    ],
)
def test_a_bad_instruction_is_named(body, complaint):
    with pytest.raises(InvalidIR, match=re.escape(complaint)):
        verify_kernel(kernel_of(body))


@pytest.mark.parametrize(
    "instr, complaint",
    [
        (Instr("neg", torch.float32, (1,)), "v1 is not defined before its use"),
        (Instr("neg", torch.float64, (0,)), "its type is torch.float64, not torch.float32"),
        (Instr("const", torch.int8, (), 300), "300 is not a torch.int8 value"),
        (Instr("index", torch.int64, (), var("i0", 5)), "i0 < 5 is not a loop"),
        (Instr("load", torch.int8, (), Access("p1", var("v0", 5))), "v0 is not an earlier bind"),
    ],
)
def test_what_text_cannot_say_is_caught_too(instr, complaint):
    kernel = kernel_of("")
    with pytest.raises(InvalidIR, match=complaint):
        verify_kernel(dataclasses.replace(kernel, body=(*kernel.body, instr)))


COPY = "with kernel(), outer(i=4):\n    store(t[i], load(f32, x[i]))\n"


@pytest.mark.parametrize(
    "steps, complaint",
    [
        (f"release(x)\n{COPY}", "step 1, with kernel.*: x is used after its release"),
        (f"{COPY}allocate(t)", "step 0.*t is not defined before its use"),
        ("allocate(t)\nallocate(t)", "t is defined twice"),
        ("allocate(x)", "x is not a temporary"),
        ("allocate(t, reuses=x)\noutputs(x)", "outputs: x is used after its release"),
        ("glue(torch.ops.aten.neg.default(ref(k)))", "k is not defined"),
        ("k = let(add(n, 1))", "n is not defined"),
        (COPY.replace("kernel()", "kernel('cuda:0')"), "x is on cpu"),
        (COPY.replace("t[i]", "y[i]"), "y is not a buffer"),
        (COPY.replace("t[i]", "x[3 - i]"), "step 0.*x is loaded and stored"),
    ],
)
def test_a_bad_step_is_named(steps, complaint):
    declared = "x = input(f32, [4])\nt = temporary(f32, [4])\ninputs(x)\n"
    verify_plan(parse_plan(f"{declared}{COPY}outputs(t)"))
    with pytest.raises(InvalidIR, match=complaint):
        verify_plan(parse_plan(declared + steps))


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ("outputs(z)", "outputs(s)", "s is not defined"),
        ("outputs(z)", "outputs(w)", "w is not defined"),
        ("b = input(f32", "b = input(f64", "b is torch.float64"),
        ("[20, 8], [1, 20]", "[10, 16], [1, 10]", "sizes 8 and 16 differ"),
        ("([2, 1], [0, 1]", "([2], [0, 1]", "window has another rank"),
        ("outer(i0=160)", "outer(i0=159)", "does not just store each element of w"),
        ("store(w[i0]", "store(z[i0]", "does not fill one operand"),
        ("s[i0]", "s[i0 // 2]", "does not load each sum once"),
        ("store(z[i0]", "store(y[i0]", "writes to the operand y"),
    ],
)
def test_a_bad_contraction_is_named(old, new, complaint):
    with pytest.raises(InvalidIR, match=complaint):
        verify_plan(parse_plan(CONTRACTIONS.replace(old, new)))

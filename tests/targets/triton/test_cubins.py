"""What Triton's compiler makes of generated code. No GPU is needed."""

import ctypes
import re

import pytest
import torch
from hypothesis import given

from firesteel.ir.ops import OPS
from firesteel.ir.printer import TYPE_NAMES
from tests.ir.kernels import BY_NAME, CASES, SOFTMAX, case, each_of, sizes
from tests.ir.random_kernels import random_cases, seeded
from tests.targets.triton.fake_cuda import parameter_types
from tests.targets.triton.support import (
    access_bits,
    compiled,
    cuobjdump,
    spilled_bytes,
    variants_of,
)

pytestmark = pytest.mark.slow

SWIGLU = """
    gate = cast(f32, load(bf16, p0[{0}]))
    up = cast(f32, load(bf16, p1[{0}]))
    store(p2[{0}], cast(bf16, mul(div(gate, add(exp(neg(gate)), 1)), up)))
"""
RMS_NORM = """
    x = add(cast(f32, load(bf16, p0[{0}*i0 + j0])), cast(f32, load(bf16, p1[{0}*i0 + j0])))
    store(p2[{0}*i0 + j0], cast(bf16, x))
    scale = rsqrt(add(div(reduce(mul(x, x), "add"), {0}), 1e-6))
    store(p4[{0}*i0 + j0], cast(bf16, mul(mul(x, scale), cast(f32, load(bf16, p3[j0])))))
"""
# Kernels at the sizes of real models, in which every access can be 16 bytes wide.
LARGE = [
    case("swiglu", "outer(i0=45088768)", SWIGLU.format("i0")),
    case("swiglu_any_batch", "outer(i0=11008*n0)", SWIGLU.format("i0"), *sizes((77,))),
    case("past_two_billion", "outer(i0=3221225472)", SWIGLU.format("i0")),
    case(
        "bias",
        "outer(i0=n0, i1=n1)",
        "store(p2[n1*i0 + i1], tanh(add(load(f32, p0[n1*i0 + i1]), load(f32, p1[i1]))))",
        *sizes((1001, 3072)),
    ),
    case(
        "transposed",
        "outer(i0=8, i1=1024, i2=768)",
        "store(p1[786432*i0 + 768*i1 + i2], load(f16, p0[786432*i0 + i1 + 1024*i2]))",
    ),
    case(
        "heads",
        "outer(i0=512, i1=12, i2=64)",
        "store(p1[768*i0 + 64*i1 + i2], load(f32, p0[64*i0 + 32768*i1 + i2]))",
    ),
    *[
        case(f"rms_norm_{n}", f"outer(i0=4096), inner(j0={n})", RMS_NORM.format(n))
        for n in (128, 768, 4096, 16384)
    ],
    *[
        case(f"softmax_{n}", f"outer(i0=4096), inner(j0={n})", SOFTMAX.format(f"{n}*i0 + j0"))
        for n in (1024, 16384, 128256)
    ],
    case(
        "rotate_half",
        "outer(i0=65536, i1=128)",
        """
        low = le(index(i1), 63)
        high = lt(-1, index(i1 - 64))
        a = load(bf16, p0[128*i0 + i1 + 64], low)
        store(p1[128*i0 + i1], where(low, a, load(bf16, p0[128*i0 + i1 - 64], high)))
        """,
    ),
    case(
        "bias_gradient",
        "outer(i0=64, i1=768), inner(j0=128)",
        """
        total = reduce(load(f32, p0[98304*i0 + i1 + 768*j0]), "add")
        store(p1[768*i0 + i1], total)
        """,
    ),
]


@each_of(CASES)
def test_the_table_compiles_without_spills(case):
    binary, _ = compiled(case)
    assert spilled_bytes(binary) == 0


@pytest.mark.parametrize("name", ["softmax_symbolic", "cumsum_symbolic", "gather_masked"])
def test_the_general_variant_compiles(name):
    binary, ptx = compiled(BY_NAME[name], variant=-1)
    assert spilled_bytes(binary) == 0 and max(access_bits(ptx, "ld")) <= 64


@seeded(12)
@given(random_cases())
def test_random_kernels_compile(case):
    assert compiled(case)[0].cubin.startswith(b"\x7fELF")


def every_op(dtype, ops):
    lines = [f"{x} = load({TYPE_NAMES[dtype]}, p{at}[i0])" for at, x in enumerate("abc")]
    for at, op in enumerate(op for op in ops if dtype in OPS[op].accepts):
        lines.append(f"store(p{at + 3}[i0], {op}({', '.join('abc'[: OPS[op].arity])}))")
    return case("every_op", "outer(i0=32)", "\n".join(lines))


@pytest.mark.parametrize("dtype", sorted(OPS["eq"].accepts, key=str), ids=str)
def test_every_op_compiles(dtype):
    kernel = every_op(dtype, OPS)
    _, ptx = compiled(kernel)
    assert ptx.count("st.global") == sum(instr.op == "store" for instr in kernel.kernel.body)
    assert "__assertfail" not in ptx, "integer overflow must wrap"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_arithmetic_is_ieee(dtype):
    ops = ["div", "sqrt", "floor", "ceil", "trunc", "round", "minimum", "maximum", "neg", "lt"]
    _, ptx = compiled(every_op(dtype, ops))
    bits = 8 * dtype.itemsize
    assert f"div.rn.f{bits}" in ptx and f"sqrt.rn.f{bits}" in ptx
    assert not re.search(r"\.(ftz|approx|full)\b", ptx)


def test_a_product_and_a_sum_round_apart():
    binary, _ = compiled(BY_NAME["contiguous"])
    machine_code = cuobjdump(binary, "-sass")
    assert "FMUL" in machine_code and "FFMA" not in machine_code


def test_a_check_is_a_device_assert():
    assert "__assertfail" in compiled(BY_NAME["gather"])[1]


@each_of(LARGE)
def test_large_kernels_move_128_bits_at_a_time(case):
    binary, ptx = compiled(case)
    assert access_bits(ptx, "ld") == {128}
    assert access_bits(ptx, "st") == {128} or case.name == "bias_gradient"
    assert spilled_bytes(binary) == 0


@each_of([LARGE[0], LARGE[4], LARGE[8], LARGE[12]])
def test_large_kernels_on_sm_80(case):
    binary, ptx = compiled(case, capability=80)
    assert ".target sm_80" in ptx and access_bits(ptx, "ld") == access_bits(ptx, "st") == {128}
    assert spilled_bytes(binary) == 0


def test_the_cubin_takes_the_arguments_that_are_passed():
    kernel = BY_NAME["symbolic"]
    for variant in (0, -1):
        binary, _ = compiled(kernel, variant=variant)
        found = re.findall(r"Offset\s*: (0x\w+)\s+Size\s*: (0x\w+)", cuobjdump(binary, "-elf"))
        spans = sorted((int(offset, 16), int(size, 16)) for offset, size in found)
        kinds = parameter_types(binary, variants_of(kernel)[variant].source)
        assert [size for _, size in spans] == [ctypes.sizeof(kind) for kind in kinds]

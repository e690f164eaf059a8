"""Kernels with arguments, and the comparison with the interpreter that every target must pass."""

import dataclasses
import math
import pickle
import re
import textwrap
from unittest import mock

import pytest
import torch

from firesteel._core.index import bounds, substitute
from firesteel.context.options import Options
from firesteel.ir.dtypes import STORABLE
from firesteel.ir.interpret import UndefinedBehaviour, run_kernel
from firesteel.ir.kernel import Kernel, signature
from firesteel.ir.ops import IDENTITIES, OPS
from firesteel.ir.printer import TYPE_NAMES
from firesteel.ir.target import KernelRequest
from firesteel.ir.text import format_kernel, parse_kernel
from firesteel.ir.verify import verify_kernel

GUARD = 64  # Bytes on each side of a buffer that a kernel must leave alone.
TOLERANCES = {
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
    torch.float32: 2e-5,
    torch.float64: 1e-12,
}


@dataclasses.dataclass(frozen=True, repr=False)
class Case:
    name: str
    kernel: Kernel
    # Each launch gives the symbols and the scalars. The first one's sizes are the hints.
    launches: tuple = ({},)
    # Buffers by name. The others are random, and as long as their indices can reach.
    given: dict = dataclasses.field(default_factory=dict)
    # How floats compare: "exact", "relative", or "absolute" too where sums may cancel.
    closeness: str = "absolute"
    signed_zeros: bool = False

    def __repr__(self):
        return f"{self.name}, launched with {self.launches}:\n{format_kernel(self.kernel)}"

    def request(self):
        sizes = signature(self.kernel).symbols
        return KernelRequest(
            self.name, self.kernel, {s.name: self.launches[0][s.name] for s in sizes}
        )

    def arguments(self, launch):
        """Fresh tensors, the same each time, then the integers and the floats."""
        buffers, sizes, scalars = signature(self.kernel)
        generator = torch.Generator().manual_seed(0)
        known = {size: launch[size.name] for size in sizes}
        lengths = dict.fromkeys(buffers, 0)
        for instr in self.kernel.accesses():
            if instr.attr.buffer not in self.given:
                nonzero = {size: max(value, 1) for size, value in known.items()}
                reach = bounds(substitute(instr.attr.index, nonzero))[1] + 1
                lengths[instr.attr.buffer] = max(lengths[instr.attr.buffer], reach)
        tensors = [
            self.given[name].flatten().clone()
            if name in self.given
            else random_tensor(lengths[name], dtype, generator)
            for name, dtype in buffers.items()
        ]
        return tensors, [*known.values(), *[launch[name] for name in scalars]]


def random_tensor(length, dtype, generator):
    if dtype.is_floating_point:
        return torch.randn(length, generator=generator, dtype=torch.float64).to(dtype)
    low, high = {torch.bool: (0, 2), torch.uint8: (0, 200)}.get(dtype, (-100, 100))
    return torch.randint(low, high, (length,), generator=generator).to(dtype)


def assert_matches_interpreter(compile_kernels, case, options=None, *, misalign=0, device="cpu"):
    """`misalign` moves each tensor that many elements off its alignment."""
    verify_kernel(case.kernel)
    request = case.request()
    on_device = dataclasses.replace(case.kernel, device=torch.device(device))
    (generated,) = compile_kernels([request._replace(kernel=on_device)], options or Options())
    launch = pickle.loads(pickle.dumps(generated.kernel)).load()
    for values in case.launches:
        expected, numbers = case.arguments(values)
        guarded = [_guarded(tensor, misalign, device) for tensor in expected]
        actual = [tensor for tensor, _ in guarded]
        try:
            with mock.patch.dict(OPS, sqrt=OPS["sqrt"]._replace(meaning=_nearest_root)):
                run_kernel(case.kernel, *expected, *numbers)
        except UndefinedBehaviour:
            raise
        except Exception as failure:
            if not any(
                i.op == "check" and i.attr.message == str(failure) for i in case.kernel.body
            ):
                raise
            with pytest.raises(type(failure), match=re.escape(str(failure))):
                launch(*actual, *numbers)
        else:
            launch(*actual, *numbers)
            for name, got, want in zip(signature(case.kernel).buffers, actual, expected):
                _assert_close(got.cpu(), want, case, f"{name} with {values}\n{generated.text}")
        for _, guards in guarded:
            assert all((guard == 0xA5).all() for guard in guards), "a write outside a buffer"


def _nearest_root(x):
    """On some CPUs, eager's square root is one place from the nearest float."""
    return torch.where(x < 0, math.nan, x).double().apply_(math.sqrt).to(x.dtype)


def _guarded(tensor, misalign, device):
    start = GUARD + misalign * tensor.itemsize
    end = start + tensor.nbytes
    memory = torch.full([end + GUARD], 0xA5, dtype=torch.uint8, device=device)
    return memory[start:end].view(tensor.dtype).copy_(tensor), (memory[:start], memory[end:])


def _assert_close(got, want, case, context):
    rtol = atol = 0
    if want.is_floating_point() and case.closeness != "exact":
        rtol = TOLERANCES[want.dtype]
        atol = torch.finfo(want.dtype).smallest_normal * rtol
        if case.closeness == "absolute" and want.numel():
            atol = rtol * max(1, want.nan_to_num(0, 0, 0).abs().max().item())
    torch.testing.assert_close(
        got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{text}\nin {context}"
    )
    if case.signed_zeros and want.is_floating_point():
        zeros = (want == 0) & (got == 0)
        assert torch.equal(got[zeros].signbit(), want[zeros].signbit()), f"sign of zero: {context}"


def case(name, loops, body, *launches, closeness="absolute", signed_zeros=False, **given):
    """The symbols n0 to n2 may be zero."""
    symbols = "".join(f"n{n} = symbol(0, None)\n" for n in range(3))
    lines = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    kernel = parse_kernel(f"{symbols}with kernel('cpu'), {loops}:\n{lines}")
    return Case(name, kernel, launches or ({},), given, closeness, signed_zeros)


def sizes(*launches):
    return [{f"n{at}": size for at, size in enumerate(launch)} for launch in launches]


def positions(count, high, low=0):
    return torch.randint(low, high, (count,), generator=torch.Generator().manual_seed(count))


def with_specials(count, every):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count))
    for at, special in enumerate([math.nan, math.inf, -math.inf]):
        values[at * every + at] = special
    return values


SOFTMAX = """
    x = load(f32, p0[{0}])
    e = exp(sub(x, reduce(x, "maximum")))
    store(p1[{0}], div(e, reduce(e, "add")))
"""
GATHER = """
    at = load(i64, p0[i0])
    ok = bit_and(le(0, at), lt(at, 11))
    check(ok, IndexError, "index out of range in 'self' \\\\ {x}")
    row = bind(where(ok, at, 0), 11)
    store(p2[24*i0 + i1], load(f32, p1[24*row + i1]))
"""
SCATTER = """
    at = bind(load(i64, p0[j0]), 7)
    scatter(p2[5*at + i0], load({}, p1[5*j0 + i0]){})
"""
_masked_rows = torch.randn(4, 9000, generator=torch.Generator().manual_seed(0))
_masked_rows[0, :5000] = _masked_rows[1] = -math.inf
_masked_rows[2, 77] = math.nan

# fmt: off
CASES = [
    case("no_loops", "outer()", "store(p1[0], add(load(f32, p0[3]), 1))"),
    case("contiguous", "outer(i0=4096)", """
        store(p2[i0], add(mul(load(f32, p0[i0]), load(f32, p1[i0])), 0.1))
    """, closeness="exact"),
    case("tail", "outer(i0=1003)", "store(p1[i0], tanh(load(f32, p0[i0])))"),
    case("symbolic", "outer(i0=n0)", """
        store(p1[i0], mul(load(f32, p0[i0]), cast(f32, scalar(x0))))
        store(p2[i0], add(scalar(x1), cast(f64, index(i0 + n0))))
    """, *[{"n0": n, "x0": 0.1, "x1": 1e-9} for n in (2048, 37, 1, 0)], closeness="exact"),
    case("fill", "outer(i0=70)", """
        store(p0[i0], const(f32, -0.0))
        store(p1[i0], const(bool, True))
        store(p2[i0], const(i64, -9223372036854775808))
        store(p3[i0], const(f64, 0.1))
        store(p4[i0], cast(bf16, const(f32, 0.1)))
        store(p5[i0], const(u8, 255))
        store(p6[i0], const(f32, nan))
        store(p7[i0], const(f32, 1e-42))
    """, closeness="exact", signed_zeros=True),
    case("broadcast", "outer(i0=9, i1=40)", """
        x = add(load(f32, p0[40*i0 + i1]), load(f32, p1[i1]))
        store(p3[40*i0 + i1], mul(x, load(f32, p2[i0])))
    """),
    case("broadcast_symbolic", "outer(i0=n0, i1=n1)", """
        store(p2[n1*i0 + i1], add(load(f32, p0[n1*i0 + i1]), load(f32, p1[i1])))
    """, *sizes((5, 48), (7, 3), (0, 4), (4, 0))),
    case("transpose", "outer(i0=70, i1=45)", "store(p1[45*i0 + i1], load(f32, p0[i0 + 70*i1]))"),
    case("transpose_batched", "outer(i0=n0, i1=n1, i2=n2)", """
        x = load(f16, p0[n1*n2*i0 + i1 + n1*i2])
        store(p1[n1*n2*i0 + n2*i1 + i2], x)
    """, *sizes((3, 64, 32), (2, 5, 19), (2, 0, 3))),
    case("four_loops", "outer(i0=2, i1=3, i2=5, i3=8)", """
        store(p1[120*i0 + 40*i1 + 8*i2 + i3], load(i32, p0[120*i0 + 8*i1 + 24*i2 + i3]))
    """),
    case("strided", "outer(i0=50)", """
        store(p1[3*i0], add(load(f64, p0[2*i0 + 1]), load(f64, p0[99 - i0])))
    """),
    case("index_arithmetic", "outer(i0=90)", """
        store(p1[i0], load(f32, p0[i0 // 7 + 13*(i0 % 7)]))
        store(p2[i0], index((i0 - 40) // 7 + 100*((i0 - 40) % 7)))
        store(p3[i0], index(min(i0, n0) + max(3*i0 - 50, 0) + (i0 - 9) // (n0 + 1)))
        store(p4[i0], index(5000000000*i0 + (20 - i0) % (n0 + 1)))
    """, *sizes((12,), (0,))),
    case("padding", "outer(i0=6, i1=21)", """
        column = index(i1)
        inside = bit_and(le(2, column), lt(column, 19))
        store(p1[21*i0 + i1], load(f32, p0[17*i0 + i1 - 2], inside))
    """, p0=torch.arange(1.0, 103)),
    case("concatenate", "outer(i0=5, i1=48)", """
        left = lt(index(i1), 16)
        a = load(bf16, p0[16*i0 + i1], left)
        b = load(bf16, p1[32*i0 + i1 - 16], bit_not(left))
        store(p2[48*i0 + i1], where(left, a, b))
    """, p0=torch.arange(80).bfloat16(), p1=-torch.arange(160).bfloat16()),
    case("masked_store", "outer(i0=77)", "store(p2[i0], load(i16, p0[i0]), load(bool, p1[i0]))"),
    case("uniform_mask", "outer(i0=40)", """
        some = lt(0, index(n0))
        store(p1[i0], load(f32, p0[n0 - 1], some))
        store(p2[0], const(i32, 7), eq(index(i0), 0))
    """, *sizes((3,), (0,)), p0=torch.arange(1.0, 4)),
    case("in_place", "outer(i0=333)", """
        x = load(f32, p0[i0])
        store(p0[i0], mul(x, 2))
        store(p1[i0], add(x, 1))
    """),
    case("bitcasts", "outer(i0=35)", """
        store(p1[i0], bitcast(i32, load(f32, p0[i0])))
        store(p3[i0], bitcast(f64, bit_xor(bitcast(i64, load(f64, p2[i0])), 1)))
        store(p5[i0], bitcast(i16, load(bf16, p4[i0])))
        store(p7[i0], bitcast(u8, load(i8, p6[i0])))
    """, closeness="exact"),
    case("gather", "outer(i0=13, i1=24)", GATHER, p0=positions(13, 11)),
    case("gather_out_of_range", "outer(i0=13, i1=24)", GATHER, p0=positions(13, 10**9, -5)),
    case("gather_masked", "outer(i0=41)", """
        at = load(i64, p0[i0])
        ok = bit_and(le(0, at), lt(at, index(n0)))
        bound = bind(at, n0)
        store(p2[i0], load(f64, p1[bound], ok))
    """, *sizes((9,)), p0=positions(41, 20, -9), p1=torch.arange(9.0).double()),
    case("second_check_fails", "outer(i0=3), inner(j0=20)", """
        x = load(i32, p0[20*i0 + j0])
        check(lt(x, 1000), ValueError, "too large")
        check(ne(x, 47), ZeroDivisionError, "forty-seven")
        store(p1[i0], reduce(x, "add"))
    """, p0=torch.arange(60).int()),
    case("check_ignores_tails", "outer(i0=5), inner(j0=19)", """
        x = load(i32, p0[19*i0 + j0])
        check(ne(x, 0), ZeroDivisionError, "zero")
        total = reduce(x, "add")
        check(ne(total, 0), ZeroDivisionError, "zero sum")
        store(p1[i0], total)
    """, p0=torch.arange(1, 96).int()),
    case("row_sum", "outer(i0=12), inner(j0=256)", """
        store(p1[i0], reduce(load(f32, p0[256*i0 + j0]), "add"))
    """),
    case("row_sum_symbolic", "outer(i0=n0), inner(j0=n1)", """
        x = cast(f32, load(bf16, p0[n1*i0 + j0]))
        store(p1[i0], reduce(add(x, 1), "add"))
        store(p2[i0], reduce(x, "maximum"))
    """, *sizes((6, 100), (3, 1), (2, 700), (0, 5), (5, 0))),
    case("full_sum", "inner(j0=20001)", 'store(p1[0], reduce(load(f32, p0[j0]), "add"))'),
    case("column_sum", "outer(i0=37), inner(j0=300)", """
        store(p1[i0], reduce(load(f32, p0[i0 + 37*j0]), "add"))
    """),
    case("column_sum_symbolic", "outer(i0=n0, i1=n1), inner(j0=n2)", """
        store(p1[n1*i0 + i1], reduce(load(f64, p0[n1*n2*i0 + i1 + n1*j0]), "add"))
    """, *sizes((2, 32, 9), (3, 5, 70), (2, 3, 0))),
    case("two_inner_loops", "outer(i0=6), inner(j0=4, j1=25)", """
        x = load(f32, p0[25*i0 + 150*j0 + j1])
        mean = div(reduce(x, "add"), 100)
        store(p1[25*i0 + 150*j0 + j1], sub(x, mean))
        store(p2[i0], mean)
    """),
    case("window", "outer(i0=7, i1=18), inner(j0=3, j1=3)", """
        store(p1[18*i0 + i1], reduce(load(f32, p0[80*i0 + 2*i1 + 40*j0 + j1]), "maximum"))
    """),
    case("uniform_operands", "outer(i0=5), inner(j0=11)", """
        store(p1[i0], reduce(load(f32, p0[i0]), "add"))
        store(p2[i0], reduce(const(i64, 1), "add"))
        store(p4[i0], reduce(load(f32, p3[j0]), "add"))
        store(p5[11*i0 + j0], scan(const(i32, 2), "add"))
    """),
    case("no_inner_loops", "outer(i0=21)", """
        x = load(f32, p0[i0])
        store(p1[i0], add(reduce(x, "add"), scan(x, "maximum")))
    """),
    case("extremes_with_nan", "outer(i0=4), inner(j0=50)", """
        x = load(f32, p0[50*i0 + j0])
        store(p1[i0], reduce(x, "maximum"))
        store(p2[i0], reduce(x, "minimum"))
        store(p3[i0], reduce(x, "add"))
        store(p4[50*i0 + j0], scan(x, "maximum"))
    """, p0=with_specials(200, 50)),
    case("argmax", "outer(i0=7), inner(j0=90)", """
        x = load(i32, p0[90*i0 + j0])
        best = eq(x, reduce(x, "maximum"))
        store(p1[i0], reduce(where(best, index(j0), 90), "minimum"))
    """),
    case("softmax", "outer(i0=10), inner(j0=77)", SOFTMAX.format("77*i0 + j0")),
    case("softmax_long", "outer(i0=4), inner(j0=9000)", SOFTMAX.format("9000*i0 + j0"),
         closeness="relative", p0=_masked_rows),
    case("softmax_columns", "outer(i0=20), inner(j0=33)", SOFTMAX.format("i0 + 20*j0")),
    case("softmax_symbolic", "outer(i0=n0), inner(j0=n1)", SOFTMAX.format("n1*i0 + j0"),
         *sizes((4, 32), (3, 131), (2, 0))),
    case("layer_norm", "outer(i0=6), inner(j0=96)", """
        x = add(load(f32, p0[96*i0 + j0]), load(f32, p1[96*i0 + j0]))
        store(p2[96*i0 + j0], x)
        centred = sub(x, div(reduce(x, "add"), 96))
        scale = rsqrt(add(div(reduce(mul(centred, centred), "add"), 96), 1e-5))
        store(p3[i0], scale)
        store(p5[96*i0 + j0], cast(f16, mul(mul(centred, scale), load(f32, p4[j0]))))
    """),
    case("row_in_place", "outer(i0=n0), inner(j0=n1)", """
        x = load(f32, p0[n1*i0 + j0])
        old = load(f32, p1[i0])
        store(p0[n1*i0 + j0], add(x, old))
        total = reduce(x, "add")
        store(p1[i0], reduce(mul(x, total), "maximum"))
    """, *sizes((3, 40), (2, 300))),
    case("cumsum", "outer(i0=5), inner(j0=70)", """
        store(p1[70*i0 + j0], scan(load(f32, p0[70*i0 + j0]), "add"))
    """),
    case("cumsum_symbolic", "outer(i0=n0), inner(j0=n1)", """
        running = scan(load(i64, p0[i0 + n0*j0]), "add")
        store(p1[i0 + n0*j0], sub(running, reduce(running, "minimum")))
    """, *sizes((3, 20), (2, 150), (3, 0))),
    case("scan_two_loops", "inner(j0=3, j1=13)", """
        store(p1[13*j0 + j1], scan(scan(load(i32, p0[j0 + 3*j1]), "add"), "maximum"))
    """),
    case("scatter_last_wins", "outer(i0=5), inner(j0=30)", SCATTER.format("f32", ""),
         p0=positions(30, 7)),
    *[
        case(f"scatter_{combine}_{dtype}", "outer(i0=5), inner(j0=30)",
             SCATTER.format(dtype, f', combine="{combine}"'), p0=positions(30, 7),
             **({"p1": with_specials(150, 40)} if dtype == "f32" else {}))
        for combine in ("add", "mul", "minimum", "maximum")
        for dtype in ("f32", "i64", "u8")
    ],
    case("scatter_masked", "inner(j0=n0)", """
        raw = load(i64, p0[j0])
        at = bind(raw, 6)
        scatter(p1[at], const(f64, 1), le(0, raw), combine="add")
    """, *sizes((100,), (0,)), p0=positions(100, 6, -3)),
    case("scatter_uniform", "outer(i0=4), inner(j0=9)", """
        scatter(p1[i0], load(i32, p0[i0]), combine="add")
    """),
    case("scatter_without_rows", "outer(i0=9)", """
        at = bind(load(i64, p0[i0]), 9)
        scatter(p2[at], load(f32, p1[i0]), combine="add")
    """, p0=torch.arange(9).flip(0)),
]
# fmt: on


def edge_values(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        values = [0, 1, -1, 2, 3, -7, 8, 31, 33, 64, 100, info.min, info.min + 1, info.max]
        return torch.tensor(values).to(dtype)
    info = torch.finfo(dtype)
    sizes = [0, info.tiny / 4, 1e-5, 0.3, 0.5, 1, 1.5, 2.5, 3, 9.7, 60, 1e4, info.max, math.inf]
    return torch.tensor([*sizes, *[-float(size) for size in sizes], math.nan], dtype=dtype)


def _over_edges(name, dtype, arity, expressions, values=None, **comparison):
    """Stores each expression of `a`, `b` and `c`, for every pair of edge values."""
    values = edge_values(dtype) if values is None else values
    if arity > 1:
        pairs = torch.cartesian_prod(values, values)
        columns = [pairs[:, 0], pairs[:, 1], values.roll(3).repeat(len(values))][:arity]
    else:
        columns = [values]
    lines = [f"{x} = load({TYPE_NAMES[dtype]}, p{at}[i0])" for at, x in enumerate("abc"[:arity])]
    lines += [f"store(p{arity + at}[i0], {text})" for at, text in enumerate(expressions)]
    given = {f"p{at}": column for at, column in enumerate(columns)}
    return case(name, f"outer(i0={len(columns[0])})", "\n".join(lines), **comparison, **given)


def _op_case(op, dtype):
    row = OPS[op]
    rounds = row.cost > OPS["div"].cost and op not in ("rem", "nextafter")
    closeness = "relative" if rounds or op == "fma" else "exact"
    return _over_edges(
        f"{op}_{TYPE_NAMES[dtype]}",
        dtype,
        row.arity,
        [f"{op}({', '.join('abc'[: row.arity])})"],
        closeness=closeness,
        signed_zeros=op not in ("minimum", "maximum", "logaddexp", "lgamma"),
    )


def _cast_case(source):
    narrow = (torch.float16, torch.bfloat16)
    targets = [
        t for t in _TYPES if t is not source and (source is torch.float32 or t not in narrow)
    ]
    if source in narrow:
        targets = [torch.float32]
    values, safe = edge_values(source), "a"
    if source.is_floating_point:
        ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 65519.9, 65520, 6e-8, 127.9]
        values = torch.cat([values, torch.tensor(ties).to(source)])
        safe = "where(bit_and(lt(-1, a), lt(a, 128)), a, 0)"
    whole = [t for t in targets if not t.is_floating_point and t is not torch.bool]
    casts = [f"cast({TYPE_NAMES[t]}, {safe if t in whole else 'a'})" for t in targets]
    name = f"casts_from_{TYPE_NAMES[source]}"
    return _over_edges(name, source, 1, casts, values, closeness="exact", signed_zeros=True)


def _fold_case(dtype):
    """Every reduction and scan of one type."""
    lines = [f"x = load({TYPE_NAMES[dtype]}, p0[21*i0 + j0])"]
    for at, op in enumerate(op for op in IDENTITIES if dtype in OPS[op].accepts):
        lines.append(f'store(p{2 * at + 1}[i0], reduce(x, "{op}"))')
        lines.append(f'store(p{2 * at + 2}[21*i0 + j0], scan(x, "{op}"))')
    return case(f"folds_{TYPE_NAMES[dtype]}", "outer(i0=3), inner(j0=21)", "\n".join(lines))


_TYPES = [dtype for dtype in TYPE_NAMES if dtype in STORABLE]
CASES += [_cast_case(dtype) for dtype in _TYPES]
CASES += [_fold_case(dtype) for dtype in _TYPES if dtype in OPS["eq"].accepts]
# Each row of OPS in each type that it takes, on the values where implementations go wrong.
OP_CASES = [_op_case(op, dtype) for op in OPS for dtype in _TYPES if dtype in OPS[op].accepts]
BY_NAME = {each.name: each for each in CASES + OP_CASES}


def each_of(cases):
    """Parametrizes a test's `case`."""
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)

"""Kernels that take the CPU target's special paths, at the sizes where each path ends."""

import torch

from tests.ir.kernels import SOFTMAX, case, positions, sizes, with_specials


def transposed(dtype, rows, columns, *launches):
    body = f"store(p1[{columns}*i0 + i1], load({dtype}, p0[i0 + {rows}*i1]))"
    name = f"transposed_{dtype}_{rows}_{columns}"
    return case(name, f"outer(i0={rows}, i1={columns})", body, *launches, closeness="exact")


def accesses(dtype, extent, *launches):
    """Every kind of load and store, with no mask, a mask for each lane, and one for all."""
    body = f"""
        some = load(bool, p0[{extent}*i0 + i1])
        whole = load(bool, p1[i0])
        store(p3[{extent}*i0 + i1], load({dtype}, p2[{extent}*i0 + i1], some), whole)
        store(p5[{extent}*i0 + i1], load({dtype}, p4[{extent}*i0 + {extent} - 1 - i1], whole), some)
        store(p7[{extent}*i0 + i1], load({dtype}, p6[2*{extent}*i0 + 2*i1]))
        store(p9[2*{extent}*i0 + 2*i1], load({dtype}, p8[2*{extent}*i0 + 2*i1], some), some)
        store(p11[{extent}*i0 + i1], load({dtype}, p10[i0], some))
        store(p13[{extent}*i0 + i1], load({dtype}, p12[{extent}*i0 + {extent} - 1 - i1], some))
    """
    loops = f"outer(i0=4, i1={extent})"
    whole = torch.tensor([True, False, False, True])
    return case(f"accesses_{dtype}_{extent}", loops, body, *launches, closeness="exact", p1=whole)


HALF_SOFTMAX = """
    x = cast(f32, load(bf16, p0[{0}]))
    e = exp(sub(x, reduce(x, "maximum")))
    store(p1[{0}], cast(bf16, div(e, reduce(e, "add"))))
"""
NORM = """
    x = add(mul(load(f32, p0[{0}]), 3), load(f32, p1[{0}]))
    store(p2[{0}], x)
    d = sub(x, div(reduce(x, "add"), 50))
    store(p3[{0}], mul(d, rsqrt(reduce(mul(d, d), "add"))))
"""
COLUMNS = """
    x = load(f32, p0[{0}])
    d = sub(x, reduce(x, "maximum"))
    store(p1[i0], reduce(mul(d, load(f32, p2[j0])), "add"))
    store(p3[i0], reduce(lt(x, -2.5), "bit_or"))
    store(p4[{0}], scan(d, "minimum"))
"""
EMBEDDING_BACKWARD = """
    at = bind(load(i64, p0[j0]), 7)
    scatter(p2[1100*at + i0], load(f32, p1[1100*j0 + i0]), combine="add")
"""
PIECES = """
    left = lt(index(i1), {0})
    a = load(f16, p0[{0}*i0 + i1], left)
    b = load(f16, p1[{1}*i0 + i1 - {0}], le({0}, index(i1)))
    store(p2[{2}*i0 + i1], where(left, a, b))
"""

# fmt: off
TUNED_CASES = [
    transposed("f32", 133, 70),
    transposed("f32", 4, 9),
    transposed("bf16", 150, 129),
    transposed("f64", 64, 64),
    transposed("bool", 17, 37),
    transposed("i16", "n0", "n1", *sizes((140, 131), (7, 40), (40, 7), (8, 16), (1, 1), (0, 9))),
    transposed("f32", 371, 357),
    transposed("f32", "n0", "n1", *sizes((357, 371), (3, 40), (40, 3))),
    case("transposed_in_place", "outer(i0=20, i1=3, i2=75)", """
        x = add(load(f32, p0[i0 + 20*i1 + 60*i2]), cast(f32, load(f16, p1[i0 + 20*i2])))
        store(p2[225*i0 + 75*i1 + i2], add(x, load(f32, p2[225*i0 + 75*i1 + i2])))
    """),
    accesses("f32", 21),
    accesses("i16", 13),
    accesses("f64", "n0", *sizes((19,), (3,))),
    accesses("u8", "n0", *sizes((19,), (3,))),
    case("step_back", "outer(i0=1021)", "store(p1[i0], exp(load(f32, p0[i0])))"),
    case("step_back_symbolic", "outer(i0=n0)", "store(p1[i0], neg(load(i16, p0[i0])))",
         *sizes((5000,), (33,), (32,), (31,), (1,))),
    case("kept_in_output", "outer(i0=n0), inner(j0=n1)", SOFTMAX.format("n1*i0 + j0"),
         *sizes((3, 1021), (2, 5))),
    case("kept_on_stack", "outer(i0=3), inner(j0=2, j1=301)",
         HALF_SOFTMAX.format("301*i0 + 903*j0 + j1")),
    case("kept_on_heap", "outer(i0=n0), inner(j0=n1)", HALF_SOFTMAX.format("n1*i0 + j0"),
         *sizes((3, 77), (2, 1), (2, 6), (2, 20000), (2, 0))),
    case("bands_of_rows", "outer(i0=2, i1=n0, i2=45)", """
        at = index(i2)
        scale = rsqrt(add(abs(load(f32, p0[45*i0 + i2])), exp(cast(f32, neg(at)))))
        store(p1[45*n0*i0 + 45*i1 + i2], mul(load(f32, p1[45*n0*i0 + 45*i1 + i2]), scale))
    """, *sizes((21,), (8,), (1,))),
    case("rounded_between_steps", "outer(i0=70)", """
        x = load(bf16, p0[i0])
        y = cast(bf16, mul(cast(f32, x), 0.3))
        z = cast(f32, where(lt(cast(f32, y), 0), x, y))
        store(p1[i0], cast(bf16, z))
        store(p2[i0], cast(bf16, div(add(z, 0.1), z)))
    """, closeness="exact", p0=with_specials(70, 9).bfloat16()),
    case("kept_by_a_store", "outer(i0=3), inner(j0=1021)", NORM.format("1021*i0 + j0")),
    case("column_tiles", "outer(i0=1100), inner(j0=131)", COLUMNS.format("1100*j0 + i0")),
    case("column_tiles_symbolic", "outer(i0=n0), inner(j0=n1)", COLUMNS.format("n0*j0 + i0"),
         *sizes((1101, 130), (5, 3), (40, 0))),
    case("column_tiles_two_loops", "outer(i0=70), inner(j0=33, j1=70)", """
        store(p1[i0], reduce(load(f32, p0[i0 + 2310*j1 + 70*j0]), "add"))
    """),
    case("column_tiles_scatter", "outer(i0=1100), inner(j0=70)", EMBEDDING_BACKWARD,
         p0=positions(70, 7)),
    *[
        case(f"pieces_{a}_{b}", f"outer(i0=3, i1={a + b})", PIECES.format(a, b, a + b),
             p0=torch.arange(3 * a).half(), p1=-torch.arange(3 * b).half())
        for a, b in [(32, 32), (8, 45), (64, 957), (5, 27)]
    ],
    case("switch_past_64_bits", "outer(i0=n0)", f"store(p0[i0], le(index(i0), {2**63 - 1}))",
         *sizes((100,), (3,))),
    case("shares_of_three_loops", "outer(i0=3, i1=n0, i2=5, i3=37)", """
        store(p0[200*n0*i0 + 200*i1 + 40*i2 + i3], index(i0 + 7*i1 + 100*i2 + 1000*i3))
    """, *sizes((4,), (1,), (2,), (3,))),
]
# fmt: on

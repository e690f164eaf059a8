"""Which code is written for which shapes, and which of it a launch picks."""

import itertools

from hypothesis import given

from firesteel._core.index import Expr, evaluate
from firesteel.ir.kernel import signature
from firesteel.targets.triton.indexing import narrow_conditions
from firesteel.targets.triton.tiling import tile
from tests.ir.kernels import BY_NAME, SOFTMAX, case, sizes
from tests.ir.random_kernels import random_cases, seeded
from tests.targets.triton.support import variants_of

COPY = "store(p1[{0}], load(f32, p0[{0}]))"


def text_of(kernel, variant=0):
    return variants_of(kernel)[variant].source.text


def chosen(kernel, **arguments):
    """The variant that these arguments get, and its number of programs."""
    arguments = {"p0": 0, "p1": 0, **arguments}
    variant = next(v for v in variants_of(kernel) if eval(v.condition, {}, arguments))
    return variant.source, eval(variant.programs, {}, arguments)


def test_masks_are_dropped_where_sizes_divide():
    assert "inside" not in text_of(case("even", "outer(i0=1024*n0)", COPY.format("i0"), {"n0": 9}))
    assert "inside" in text_of(case("odd", "outer(i0=1000*n0)", COPY.format("i0"), {"n0": 9}))


def test_indices_widen_only_when_they_must():
    assert "int64" not in text_of(case("small", "outer(i0=2000000000)", COPY.format("i0")))
    assert "int64" in text_of(case("strided", "outer(i0=2000000000)", COPY.format("2*i0")))
    rows = case("rows", "outer(i0=n0, i1=8)", COPY.format("4096*i0 + i1"), {"n0": 100})
    assert chosen(rows, n0=500_000)[0].types[-1] == "i32"
    assert chosen(rows, n0=2**19 + 1)[0].types[-1] == "i64"


@seeded(30)
@given(random_cases())
def test_the_conditions_for_narrow_indices_bound_every_index(case):
    launch = {name: size * 10**9 for name, size in case.launches[0].items()}
    kernel = tile(case.kernel, launch, deterministic=False).kernel
    conditions = narrow_conditions(kernel, signature(case.kernel).symbols)
    limit = max([2**31, *[evaluate(size, launch) for size in conditions]])
    extents = [evaluate(axis.extent, launch) for axis in kernel.loops]
    binds = {f"v{at}": 3 for at in range(len(kernel.body))}
    for corner in itertools.product(*[(0, extent - 1) if extent else () for extent in extents]):
        point = launch | binds | {axis.name: at for axis, at in zip(kernel.loops, corner)}
        for index in kernel.indices():
            assert not isinstance(index, Expr) or abs(evaluate(index, point)) <= limit


def test_hints_of_alignment_are_tested_at_launch():
    kernel = case("copy", "outer(i0=n0)", COPY.format("i0"), {"n0": 4096})
    assert chosen(kernel, n0=12)[0].multiples == (16, 16, 4)
    assert chosen(kernel, n0=13)[0].multiples == (16, 16, 1)
    assert chosen(kernel, n0=12, p1=8)[0].multiples == (1, 1, 1)


def test_a_size_that_does_not_matter_to_vectors_makes_no_variant():
    kernel = case("batch", "outer(i0=768*n0)", COPY.format("i0"), {"n0": 16})
    assert chosen(kernel, n0=16)[0] == chosen(kernel, n0=3)[0]


def test_a_row_stays_in_registers_while_it_fits():
    kernel = case(
        "rows", "outer(i0=n0), inner(j0=n1)", SOFTMAX.format("n1*i0 + j0"), *sizes((999, 400))
    )
    assert chosen(kernel, n0=5, n1=512)[0].text.count("tl.load") == 1
    assert chosen(kernel, n0=5, n1=516)[0].text.count("tl.load") == 2


def test_only_layouts_that_disagree_are_tiled():
    assert "y = " in text_of(BY_NAME["transpose"])
    assert "y = " not in text_of(BY_NAME["broadcast"]) + text_of(BY_NAME["four_loops"])


def test_a_short_loop_joins_the_one_that_continues_it():
    # As when a tensor meets one of half its width.
    body = "x = add(load(f32, p0[128*{0} + 2*{1} + {2}]), load(f32, p1[64*{0} + {1}]))\n"
    halves = body.format("i0", "i1", "i2") + "store(p2[128*i0 + 2*i1 + i2], x)"
    assert "y = " not in text_of(case("flat", "outer(i0=99, i1=64, i2=2)", halves))
    summed = body.format("i0", "j0", "j1") + 'store(p2[i0], reduce(x, "add"))'
    assert "for " not in text_of(case("rows", "outer(i0=9999), inner(j0=64, j1=2)", summed))


def test_each_thread_walks_its_own_pooling_window():
    assert "in range(0, 9, 1)" in text_of(BY_NAME["window"])


def test_a_tall_transpose_is_not_held_to_65535_programs():
    body = "store(p1[64*i0 + i1], load(f32, p0[i0 + 8388608*i1]))"
    source, programs = chosen(case("tall", "outer(i0=8388608, i1=64)", body))
    assert programs == 2**19 and "program_id(1)" not in source.text


def test_a_long_scatter_is_spread_over_programs():
    assert chosen(BY_NAME["scatter_masked"], n0=10**6)[1] > 1000

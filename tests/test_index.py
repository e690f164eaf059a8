import copy
import itertools
import math
import operator
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import pytest
import sympy
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from firesteel._core.index import (
    Expr,
    bounds,
    dot,
    evaluate,
    maximum,
    merge_dims,
    minimum,
    node_count,
    proves_divisible,
    proves_le,
    split_dims,
    stride,
    substitute,
    symbol,
    symbols,
    var,
    variables,
)

s, t, u, z = symbol("s", 2), symbol("t", 2), symbol("u", 0), symbol("z")
half = (s - 1) // 2 + 1
i, j, k = var("i", 12), var("j", 4), var("k", 768)
a, b, c, d, h = var("a", s), var("b", t), var("c", s * t), var("d", u), var("h", half)
NAMES = {x.name: x for x in (s, t, u, z, i, j, k, a, b, c, d, h)}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def build(text):
    return eval(text, {"min": minimum, "max": maximum, "half": half}, NAMES)


def strides_of(shape):
    return [math.prod(shape[at + 1 :]) for at in range(len(shape))]


def flatten(coordinates, shape):
    return dot(coordinates, strides_of(shape))


def unflatten(flat, shape):
    return [flat // step % size for step, size in zip(strides_of(shape), shape)]


def loops_over(shape):
    return [var(f"i{at}", size) for at, size in enumerate(shape)]


def visit(loops, indices, sizes):
    """The values of the indices, in the order of the loops."""
    names = [loop.name for loop in loops]
    points = itertools.product(*(range(evaluate(loop.extent, sizes)) for loop in loops))
    return [[evaluate(x, sizes | dict(zip(names, point))) for x in indices] for point in points]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(4*i + j) // 4", "i"),
        ("(4*i + j) % 4", "j"),
        ("(a*t + b) // t", "a"),
        ("(a*t + b) % t", "b"),
        ("(a*u + d) // u", "a"),
        ("(i*half + h) // half", "i"),
        ("(i*half + h) % half", "h"),
        ("(a*t + b) // (s*t)", "0"),
        ("c // t % s", "c // t"),
        ("(s - 1 - a) % s", "-a + s - 1"),
        ("(a + s) // s", "1"),
        ("(a - s) // s", "-1"),
        ("(8*i + k) // 4", "2*i + k // 4"),
        ("(4*i + j) // 8", "i // 2"),
        ("(4*i + j) % 8", "j + 4*(i % 2)"),
        ("(s*i + a) // (3*s)", "i // 3"),
        ("(s*k + a) % (s*t)", "(k % t)*s + a"),
        ("(half*k + h) // (half*t)", "k // t"),
        ("((s + 1)*k + a) // (3*s + 3)", "k // 3"),
        ("(65*i + j) // 64", "i"),
        ("k // 4 // 8", "k // 32"),
        ("k // s // t", "k // (s*t)"),
        ("k % 24 % 4", "k % 4"),
        ("k % (s*t) % s", "k % s"),
        ("k % z % z", "k % z"),
        ("k % 24 // 4", "(k // 4) % 6"),
        ("k % (s*t) // s", "(k // s) % t"),
        ("15*(k // 5) + 3*(k % 5)", "3*k"),
        ("t*z*(k // z) + t*(k % z)", "k*t"),
        ("8*(k // 4 % 6) + 2*(k % 4)", "2*(k % 24)"),
        ("s*(k // s % t) + k % s", "k % (s*t)"),
        ("6*(k // 24) + k // 4 % 6", "k // 4"),
        ("t*(k // (s*t)) + k // s % t", "k // s"),
        ("(j + 9) // 8", "1"),
        ("(j - 4) // 4", "-1"),
        ("(j - 4) % 4", "j"),
        ("j // -4", "(-j + 4) // 4 - 1"),
        ("(half - 1) // 2 + 1", "(s + 3) // 4"),
        ("min(a, s)", "a"),
        ("max(a, s - 1)", "s - 1"),
        ("min(max(i - 1, 0), 11)", "max(i - 1, 0)"),
        ("min(min(k, s), s)", "min(k, s)"),
        ("max(t, s) - max(s, t)", "0"),
        ("a*max(u, 1) + d", "a*u + d"),
        ("(a*max(u, 1) + d) // max(u, 1)", "a"),
        ("(s + 1)*(s - 1)", "s*s - 1"),
        ("i + True", "i + 1"),
        # These stay: the rule's condition fails or is unknown.
        ("(4*i + j + 1) // 4", "i + (j + 1) // 4"),
        ("k // 3 // z", "(k // 3) // z"),
        ("k % 10 % 4", "(k % 10) % 4"),
        ("b // s", "b // s"),
        ("a*max(u, 1) + b", "a*max(u, 1) + b"),
    ],
)
def test_simplifies(text, expected):
    assert str(build(text)) == expected


@pytest.mark.parametrize(
    ("low", "high", "proven"),
    [
        ("a + 1", "s", True),
        ("a + 2", "s", False),
        ("a*t + b", "s*t - 1", True),
        ("a*t + b", "s*t - 2", False),
        ("s + t", "s*t", True),
        ("s + t + 1", "s*t", False),
        ("4*s", "s*s + 4", True),
        ("c // t", "s - 1", True),
        ("2*h", "s - 1", True),
        ("2*h + 1", "s - 1", False),
        ("half", "s", True),
        ("k % s", "s - 1", True),
        ("k % s", "k", True),
        ("min(s, t)", "max(s, u)", True),
        ("s", "s*u", False),
        ("s + d", "s*u + d", True),
        ("0", "z", False),
    ],
)
def test_proves_le(low, high, proven):
    assert proves_le(build(low), build(high)) is proven


def test_queries():
    index = 3 * s * i + j // 2 + a * b + t
    assert variables(index) == {i, j, a, b}
    assert symbols(index) == {s, t}
    assert symbols(c // 2) == variables(s) == variables(3) == frozenset()
    assert [stride(index, x) for x in (i, j, a, k)] == [3 * s, None, None, 0]
    assert stride(i + i // 2, i) is None
    assert stride(i * i, i) is None
    assert bounds(4 * i - j) == (-3, 44)
    assert bounds(s - 1 - a) == (0, None)
    assert bounds(z % 5) == (0, 4)
    assert bounds(2**62 * i) == (0, None)
    assert bounds(7) == (7, 7)
    assert [node_count(x) for x in (z, z + 1, z % 5, z % 5 + z // 7)] == [2, 3, 5, 10]
    assert proves_divisible(4 * s * i + 8 * s, 2 * s)
    assert proves_divisible(4 * i % 8, 4)
    assert not proves_divisible(4 * i + 2, 4)


def test_structure():
    assert ((2 * i * s + j + 5).kind, (2 * i * s + j + 5).args) == ("add", (2 * i * s, j, 5))
    assert ((2 * i * s).kind, (2 * i * s).args, (i * s).args) == ("mul", (2, i, s), (i, s))
    assert ((k // s).kind, (k % s).kind, (k % s).args) == ("floordiv", "mod", (k, s))
    assert (minimum(5, k).kind, maximum(5, k).kind, maximum(5, k).args) == ("min", "max", (k, 5))
    assert (c.kind, c.name, c.extent, c.args, s.kind) == ("var", "c", s * t, (), "symbol")
    assert not hasattr(s, "extent")
    assert not hasattr(i + 1, "name")
    assert type(i - i) is int
    assert var("i", 1).kind == "var"


def test_identity():
    assert var("i", 12) == i
    assert hash(j + var("i", 12)) == hash(i + j)
    assert len({i, var("i", 13), symbol("i", 0, 11), symbol("i", 0), symbol("i")}) == 5
    assert (i == 0, i != 0, i == "i") == (False, True, False)


def test_substitute_replaces_all_at_once_and_inside_extents():
    assert substitute(4 * i + j, {i: j, j: i}) == 4 * j + i
    assert substitute(c // s, {s: 4, t: 3}) == var("c", 12) // 4
    assert substitute(c // s, MappingProxyType({c: b * s + a})) == b
    assert substitute(s * i + t, {s: 0, t: 5}) == substitute(5, {i: j}) == 5


LEAVES = st.sampled_from(["s", "u", "z", "j", "a", "d", "h"]) | st.integers(-6, 9).map(
    "({})".format
)
SIZES = st.sampled_from(["2", "3", "4", "6", "(-2)", "s", "u", "z", "(2*s)", "(s*u)", "(s + 1)"])
ANY_PAIR = ["({} + {})", "({} - {})", "({} * {})", "({} // {})", "min({}, {})", "max({}, {})"]
TEXTS = st.recursive(
    LEAVES,
    lambda x: (
        st.builds(str.format, st.sampled_from(ANY_PAIR), x, x)
        | st.builds(str.format, st.sampled_from(["({} // {})", "({} % {})"]), x, SIZES)
        | st.builds("({}*{} + {})".format, x, SIZES, x)
    ),
    max_leaves=8,
)
POINTS = [
    {"s": size, "u": count, "z": signed, "j": at % 4, "a": row, "d": last, "h": row // 2}
    for at, (size, count, signed) in enumerate(itertools.product((2, 3, 5), (1, 4), (-3, 0, 2)))
    for row in range(size)
    for last in (0, count - 1)
]


def defined_values(text):
    """The index, and the points at which Python can evaluate its text, each with the value."""
    code, found = compile(text, "index", "eval"), []
    for point in POINTS:
        try:
            found.append((point, eval(code, {}, point)))
        except ZeroDivisionError:
            continue
    assume(found)
    return build(text), found


@seeded
@given(TEXTS)
def test_value_text_and_bounds_agree_with_python(text):
    index, values = defined_values(text)
    low, high = bounds(index)
    printed = compile(str(index), "index", "eval")
    for point, value in values:
        assert evaluate(index, point) == eval(printed, {}, point) == value
        assert low is None or low <= value
        assert high is None or value <= high
    assert pickle.loads(pickle.dumps(index)) == copy.deepcopy(index) == index


def to_sympy(index):
    if isinstance(index, int):
        return sympy.Integer(index)
    if index.kind in ("var", "symbol"):
        return sympy.Symbol(index.name, integer=True)
    return {
        "add": sympy.Add,
        "mul": sympy.Mul,
        "floordiv": lambda x, n: sympy.floor(x / n),
        "mod": lambda x, n: x - n * sympy.floor(x / n),
        "min": sympy.Min,
        "max": sympy.Max,
    }[index.kind](*map(to_sympy, index.args))


@settings(seeded, max_examples=60)
@given(TEXTS)
def test_args_mean_the_same_to_sympy(text):
    index, values = defined_values(text)
    mirrored = to_sympy(index)
    for point, value in values[::17]:
        assert (
            mirrored.xreplace({x: sympy.Integer(point[x.name]) for x in mirrored.free_symbols})
            == value
        )


@settings(seeded, max_examples=60)
@given(
    st.recursive(
        st.sampled_from(["s", "t", "z", "i", "2", "(-3)"]),
        lambda x: st.builds(str.format, st.sampled_from(ANY_PAIR[:3]), x, x),
        max_leaves=10,
    )
)
def test_polynomials_expand_as_in_sympy(text):
    plain = {name: to_sympy(leaf) for name, leaf in NAMES.items()}
    assert to_sympy(build(text)) == sympy.expand(eval(text, {}, plain))


@st.composite
def regrouped(draw, factors):
    """A shape whose sizes are products of neighbouring factors."""
    shape = [factors[0]]
    for factor in factors[1:]:
        shape.append(shape.pop() * factor if draw(st.booleans()) else factor)
    return shape


FACTORS = st.lists(st.sampled_from([2, 3, 4, s, t, u, half, t + 1]), min_size=1, max_size=5)


@seeded
@given(FACTORS, st.data())
def test_unflatten_then_flatten_is_the_identity(factors, data):
    source = data.draw(regrouped(factors))
    target = data.draw(regrouped(data.draw(st.permutations(factors))))
    loops = loops_over(source)
    flat = flatten(loops, source)
    assert unflatten(flat, source) == loops
    assert flatten(unflatten(flat, target), target) == flat


@settings(seeded, max_examples=100)
@given(FACTORS, st.data())
def test_splitting_makes_a_transposed_reshape_linear_and_merging_keeps_it_so(factors, data):
    source, target = data.draw(regrouped(factors)), data.draw(regrouped(factors))
    order = data.draw(st.permutations(range(len(target))))
    loops = loops_over(source)
    coordinates = unflatten(flatten(loops, source), target)
    index = flatten([coordinates[at] for at in order], [target[at] for at in order])
    sizes = {"s": 3, "t": 2, "u": 2}
    expected = visit(loops, [index], sizes)
    for reshape in (split_dims, merge_dims):
        loops, mapping = reshape(loops, [index])
        index = substitute(index, mapping)
        assert all(stride(index, loop) is not None for loop in loops)
        assert visit(loops, [index], sizes) == expected
    assert len(loops) <= len(target)


@pytest.mark.parametrize(
    ("reshape", "loops", "indices", "extents"),
    [
        (merge_dims, [i, j, k], [3072 * i + 768 * j + k], [36864]),
        (merge_dims, [i, j, k], [3072 * i + 768 * j + k, k], [48, 768]),
        (merge_dims, [i, j, k], [3072 * i + 768 * j + k, i], [12, 3072]),
        (merge_dims, [i, j], [4 * i + j, i + 12 * j], [12, 4]),
        (merge_dims, [i, j], [(4 * i + j) // 5, (4 * i + j + 1) % 3], [48]),
        (merge_dims, [i, j], [(4 * i + j) // 2, 47 - 4 * i - j], [48]),
        (merge_dims, [a, b], [2 * t * a + 2 * b + 1, 0], [s * t]),
        (merge_dims, [a, d], [u * a + d], [s * u]),
        (merge_dims, [a, d], [maximum(u, 1) * a + d], [s * u]),
        (merge_dims, [a, b], [s * a + b], [s, t]),
        (merge_dims, [i, var("one", 1), j], [4 * i + j + 7 * var("one", 1)], [48]),
        (merge_dims, [var("one", 1)], [var("one", 1)], []),
        (merge_dims, [i, var("none", 0)], [i], [0]),
        (split_dims, [k], [k // 64, k % 64], [12, 64]),
        (split_dims, [j, k], [(k + 768 * j) // 64], [4, 12, 64]),
        (split_dims, [k], [k // 4 % 8], [24, 8, 4]),
        (split_dims, [i], [(3 * i + 1) // 6], [6, 2]),
        (split_dims, [i], [(11 - i) // 4], [3, 4]),
        (split_dims, [c], [c // t], [s, t]),
        (split_dims, [i], [i // 5], [12]),
        (split_dims, [i], [(i + 1) // 4], [12]),
    ],
)
def test_loops(reshape, loops, indices, extents):
    new, mapping = reshape(loops, indices)
    assert [loop.extent for loop in new] == extents
    assert list(mapping) == loops
    sizes = {"s": 3, "t": 4, "u": 2}
    moved = [substitute(index, mapping) for index in indices]
    assert visit(new, moved, sizes) == visit(loops, indices, sizes)


@pytest.mark.parametrize(
    ("reshape", "loops", "index"), [(merge_dims, [i, j], 4 * i + j), (split_dims, [k], k % 64)]
)
def test_new_loops_avoid_names_in_use(reshape, loops, index):
    usual = {loop.name for loop in reshape(loops, [index])[0]}
    new, _ = reshape(loops, [index, *(var(name, 3) for name in usual)])
    assert len(new) == len(usual)
    assert not usual & {loop.name for loop in new}


def test_hash_and_text_are_the_same_in_another_process():
    index = (a * t + j) % s + minimum(k, s) * i + b // 3
    script = (
        "import pickle, sys; from firesteel._core.index import symbol\n"
        "others = [symbol(name, 2) for name in 'zts']\n"
        "index = pickle.load(sys.stdin.buffer); print(hash(index), index)"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps(index),
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    assert printed.decode().strip() == f"{hash(index)} {index}"


def test_threads_and_sweeps_of_dead_atoms_keep_equal_things_equal():
    def churn(_):
        return [var("n", 10**6) // n for n in range(2, 10_000)][::1000]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(churn, range(4))
    assert all(other == first for other in others)


def test_shared_parts_are_substituted_and_pickled_once():
    def doubled(x):
        for n in range(10):
            x = x // (s + n) + x % (t + n)
        return x

    assert substitute(doubled(k), {k: z}) == doubled(z)
    assert len(pickle.dumps(doubled(k))) < len(str(doubled(k))) / 4


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, n: minimum(x + 1, symbol(f"n{n}")), "nested more than 64"),
        (lambda x, n: x + symbol(f"n{n}"), "too large"),
        (lambda x, n: x * z, "too large"),
        (lambda x, n: x * (symbol(f"n{n}") + 1), "too large"),
        (lambda x, n: x // (s + n) + x % (t + n), "too large"),
    ],
)
def test_limits_are_refused(step, message):
    index = z
    with pytest.raises(ValueError, match=message):
        for n in range(2000):
            index = step(index, n)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (OverflowError, lambda: i + 2**63),
        (OverflowError, lambda: i * 2**62 * 2),
        (OverflowError, lambda: i + (2**63 - 1) + 1),
        (OverflowError, lambda: -(i * -(2**63))),
        (OverflowError, lambda: symbol("n", 0, 2**63)),
        (OverflowError, lambda: evaluate(s * t, {"s": 2**32, "t": 2**32})),
        (OverflowError, lambda: evaluate(z // u, {"z": -(2**63), "u": -1})),
        (ZeroDivisionError, lambda: i // 0),
        (ZeroDivisionError, lambda: i % False),
        (ZeroDivisionError, lambda: proves_divisible(i, 0)),
        (ZeroDivisionError, lambda: substitute(k // u, {u: 0})),
        (ZeroDivisionError, lambda: evaluate(k % u, {"k": 1, "u": 0})),
        (KeyError, lambda: evaluate(i + j, {"i": 0})),
        (TypeError, lambda: evaluate(i, {"i": 0.5})),
        (TypeError, lambda: i + 0.5),
        (TypeError, lambda: i / 2),
        (TypeError, lambda: i < j),
        (TypeError, lambda: operator.index(i)),
        (TypeError, lambda: Expr()),
        (TypeError, lambda: var(3, 3)),
        (TypeError, lambda: bounds(None)),
        (TypeError, lambda: dot([i], ["1"])),
        (TypeError, lambda: dot([i], [1], None)),
        (TypeError, lambda: substitute(i, [(i, j)])),
        (ValueError, lambda: dot([i, j], [1])),
        (ValueError, lambda: var("n", i)),
        (ValueError, lambda: var("n", -1)),
        (ValueError, lambda: symbol("n", 3, 2)),
        (ValueError, lambda: substitute(i, {i + 1: j})),
        (ValueError, lambda: substitute(a, {s: i})),
        (ValueError, lambda: stride(s, s)),
        (ValueError, lambda: merge_dims([i, i], [])),
        (ValueError, lambda: split_dims([s], [])),
        (ValueError, lambda: merge_dims(loops_over([2] * 300), [])),
        (ValueError, lambda: i.__reduce__()[0](([], [(1, [0])]))),
    ],
)
def test_bad_input_raises(error, call):
    with pytest.raises(error):
        call()


def test_a_rule_whose_result_would_overflow_is_skipped():
    assert evaluate(z // 2**40 // 2**40, {"z": -5}) == -1


@pytest.mark.parametrize("rows", [4099, s])
def test_chained_transposes_stay_within_64_bits(rows):
    def chain(flat, rows):
        for step in range(8):
            flat = flat % (rows + step) * (2**30 // (rows + step)) + flat // (rows + step)
        return flat

    index = chain(var("n", 2**30), rows)
    assert evaluate(index, {"n": 2**30 - 7, "s": 4099}) == chain(2**30 - 7, 4099)


def test_other_types_get_their_turn():
    class Other:
        def __radd__(self, index):
            return "reflected"

    assert i + Other() == "reflected"

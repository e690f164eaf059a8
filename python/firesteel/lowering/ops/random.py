"""Random tensors. Each op draws a key from torch's generator at run time, and expands it itself."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._compat.ops.operators import operator_name, operator_path
from ...ir.dtypes import compute_type
from ...ir.kernel import Failure, Index
from ...ir.math import apply, cos, log, sin, sqrt, where
from ...ir.plan import Argument, Call, Ref, Results, View
from ...ir.value import Value
from .. import philox
from ..draft import Decline
from ..op import Family, Op
from ..shapes import like_result, require_broadcast, require_ordered

lowers = Family()

_DRAW = torch.ops.aten.random_.default
_SIGNIFICANT_BITS = {torch.float16: 11, torch.bfloat16: 8, torch.float32: 24, torch.float64: 53}

# Each is called as `lowering(op, key, *args, **kwargs)`.
_keyed = Family()


def _uniforms(words: Sequence[Value], dtype: torch.dtype) -> list[Value]:
    """Turn words into numbers in [0, 1), which stay there when rounded to `dtype`."""
    bits = _SIGNIFICANT_BITS[dtype]
    numbers = _long_words(words) if dtype is torch.float64 else words
    return [(n & (2**bits - 1)).to(compute_type(dtype)) * 2.0**-bits for n in numbers]


def _long_words(words: Sequence[Value]) -> list[Value]:
    a, b, c, d = (word.to(torch.int64) for word in words)
    return [(a << 32) ^ b, (c << 32) ^ d]


def _normals(words: Sequence[Value], dtype: torch.dtype) -> list[Value]:
    """Turn words into normal numbers by Box and Muller's method."""
    uniforms = _uniforms(words, compute_type(dtype))
    normals = []
    for u, v in zip(uniforms[::2], uniforms[1::2]):
        radius, angle = sqrt(-2 * log(1 - u)), 2 * math.pi * (v - 0.5)
        normals += [radius * cos(angle), radius * sin(angle)]
    return normals


def _floats(
    op: Op,
    key: View,
    target: View,
    sample: Callable[[Sequence[Value], torch.dtype], list[Value]],
    shape: Callable[[Value], Value] = lambda value: value,
) -> View:
    dtype = target.dtype
    if not dtype.is_floating_point:
        raise Decline
    per_call = 2 if dtype is torch.float64 else 4
    return philox.fill(op, target, key, per_call, lambda w: list(map(shape, sample(w, dtype))))


def _trials(op: Op, key: View, target: View, chance: float) -> View:
    if not 0 <= chance <= 1:
        raise Decline
    if chance in (0, 1):
        return op.copy(target, chance)
    return philox.fill(op, target, key, 4, lambda words: [_succeeds(w, chance) for w in words])


def _succeeds(word: Value, chance: float) -> Value:
    return word < min(round(chance * 2**32), 2**32 - 1) - 2**31


@_keyed("rand", "rand_like")
def rand(op: Op, key: View, *args: Argument, **options: object) -> View:
    return _floats(op, key, op.output(), _uniforms)


@_keyed("randn", "randn_like")
def randn(op: Op, key: View, *args: Argument, **options: object) -> View:
    return _floats(op, key, op.output(), _normals)


@_keyed("uniform")
def uniform(op: Op, key: View, x: View, low: float = 0, high: float = 1, **options: object) -> View:
    if not x.dtype.is_floating_point or not 0 <= high - low <= torch.finfo(x.dtype).max:
        raise Decline

    def stretched(unit: Value) -> Value:
        value = (unit * (high - low) + low).rounded(x.dtype)
        return where(value == value.like(high).rounded(x.dtype), low, value)

    return _floats(op, key, op.output(), _uniforms, stretched)


@_keyed("exponential")
def exponential(op: Op, key: View, x: View, rate: float = 1, **options: object) -> View:
    def sample(words: Sequence[Value], dtype: torch.dtype) -> list[Value]:
        # Neither infinite nor zero, since samplers divide by it.
        wide = compute_type(dtype)
        least = 2.0 ** -_SIGNIFICANT_BITS[wide]
        return [-log(apply("maximum", unit, least / 2)) / rate for unit in _uniforms(words, wide)]

    if not rate > 0:
        raise Decline
    return _floats(op, key, op.output(), sample)


@_keyed("normal_functional")
def normal_like(
    op: Op, key: View, x: object, mean: float = 0, std: float = 1, **options: object
) -> View:
    if not std >= 0:
        raise Decline
    return _floats(op, key, op.output(), _normals, lambda normal: normal * std + mean)


@_keyed("normal")
def normal(
    op: Op, key: View, mean: Any, std: Any = 1, size: object = None, **options: object
) -> View:
    if size is not None:
        return normal_like(op, key, None, mean, std)
    dtype = compute_type(op.output().dtype)
    noise = _floats(op, key, like_result(op, dtype), _normals)
    loop = op.loop()
    spread = loop.read(std, dtype)
    loop.check(spread >= 0, Failure("RuntimeError", "normal expects std >= 0"))
    return loop.write(loop.read(noise) * spread + loop.read(mean, dtype))


@_keyed("randint.default", "randint.generator")
def randint(op: Op, key: View, high: Index, size: object, **options: object) -> View:
    return randint_between(op, key, 0, high)


@_keyed("randint_like.default", "randint_like.generator")
def randint_like(op: Op, key: View, x: View, high: Index, **options: object) -> View:
    return randint_between(op, key, 0, high)


@_keyed("randint_like.low_dtype", "randint_like.low_generator_dtype")
def randint_like_between(
    op: Op, key: View, x: View, low: Index, high: Index, **options: object
) -> View:
    return randint_between(op, key, low, high)


@_keyed("randint.low", "randint.low_generator")
def randint_between(
    op: Op, key: View, low: Index, high: Index, *size: object, **options: object
) -> View:
    """Take the remainder of 63 random bits, which is even to one part in 2^15 at worst."""
    dtype = op.output().dtype
    if dtype.is_floating_point:
        least, most = -(2 ** _SIGNIFICANT_BITS[dtype]), 2 ** _SIGNIFICANT_BITS[dtype]
    else:
        least, most = (0, 1) if dtype is torch.bool else _ends(dtype)
    least, most = max(least, -(2**47)), min(most, 2**47)
    if not (isinstance(low, int) and isinstance(high, int)):
        require_ordered(op, (low, high - 1))
        if dtype is not torch.int64:
            raise Decline
    elif not least <= low < high <= most + 1:
        raise Decline

    def sample(words: Sequence[Value]) -> list[Value]:
        return [apply("rem", n & (2**63 - 1), high - low) + low for n in _long_words(words)]

    return philox.fill(op, op.output(), key, 2, sample)


def _ends(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


@_keyed("bernoulli")
def bernoulli(op: Op, key: View, x: View, p: Any = None, **options: object) -> View:
    chance = x if p is None else p
    if not isinstance(chance, View):
        return _trials(op, key, op.output(), chance)
    if not chance.dtype.is_floating_point:
        raise Decline
    require_broadcast(op, chance.sizes, x.sizes)
    noise = _floats(op, key, like_result(op, compute_type(chance.dtype)), _uniforms)
    loop = op.loop()
    limit = loop.read(chance)
    loop.check(
        (limit >= 0) & (limit <= 1), Failure("RuntimeError", "bernoulli expects 0 <= p <= 1")
    )
    return loop.write(loop.read(noise) < limit)


@_keyed("native_dropout")
def dropout(op: Op, key: View, x: View, p: float, train: bool | None) -> tuple[View, View]:
    """Draw a mask, on the CPU in a kernel of its own, and apply it in a map, which fuses."""
    if not x.dtype.is_floating_point or op.output(1).dtype is not torch.bool:
        raise Decline
    keep = 1 if train is False else 1 - p
    mask = op.output(1)
    if op.runs_on.fuses_random_bits and 0 < keep < 1:
        loop = op.loop(mask.sizes)
        loop.store(mask, _succeeds(philox.word_for(loop, key, mask.address(loop.index)), keep))
    else:
        _trials(op, key, mask, keep)
    return _masked(op, op.output(0), x, mask, 1 / keep if keep else 0), mask


@lowers("native_dropout_backward")
def dropout_backward(op: Op, grad: View, mask: View, scale: float) -> View:
    if not grad.dtype.is_floating_point:
        raise Decline
    return _masked(op, op.output(), grad, mask, scale)


def _masked(op: Op, result: View, x: View, mask: View, scale: float) -> View:
    loop = op.loop(result.sizes)
    value = loop.read(x, result.dtype)
    loop.store(result, value * loop.read(mask, value.dtype) * scale)
    return result


def _run(op: Op, name: str, draw: Call, key: View, *args: Argument, **kwargs: Argument) -> Argument:
    """Draw a key and lower the op. If that declines the draw is dropped, so ATen sees no change."""
    declined = op.draft.options.eager_random or kwargs.get("generator") or kwargs.get("pin_memory")
    if declined or any(isinstance(arg, Ref) for arg in args):
        raise Decline
    op.emit(draw)
    return _keyed[name](op, key, *args, **kwargs)


def _drawing(
    key: View, target: object, *args: Argument, results: Results = None, **kwargs: Argument
) -> Call:
    writes = frozenset({key.buffer})
    return Call(target, (*args, key), kwargs, results, "glue", operator_name(target), writes)


def _plain(name: str, op: Op, *args: Argument, **kwargs: Argument) -> Argument:
    key = op.temporary([2], torch.int32)
    return _run(op, name, _drawing(key, _DRAW), key, *args, **kwargs)


lowers.update({name: functools.partial(_plain, name) for name in _keyed})


# Activation checkpointing wraps each random op, to run it again in backward from the same state.
# Here it is the drawing of the key that is wrapped.


def _name_of(target: object) -> str:
    namespace, packet, *overload = operator_path(target) or ("", "")
    for name in (".".join([packet, *overload]), packet):
        if f"{namespace}::{name}" in _keyed:
            return f"{namespace}::{name}"
    raise Decline


@lowers("higher_order::run_and_save_rng_state")
def run_and_save(op: Op, target: object, *args: Argument, **kwargs: Argument) -> Argument:
    state_example, op.example = op.node.meta["val"]
    try:
        key, state = op.temporary([2], torch.int32), op.draft.fresh_name("b")
        draw = _drawing(key, op.node.target, _DRAW, results=(state, None))
        result = _run(op, _name_of(target), draw, key, *args, **kwargs)
        op.flush()
    finally:
        op.example = op.node.meta["val"]
    return op.draft.adopt(state, state_example, "result"), result


@lowers("higher_order::run_with_rng_state")
def run_with(op: Op, state: View, target: object, *args: Argument, **kwargs: Argument) -> Argument:
    key = op.temporary([2], torch.int32)
    draw = _drawing(key, op.node.target, state, _DRAW)
    return _run(op, _name_of(target), draw, key, *args, **kwargs)


@lowers("higher_order::graphsafe_run_with_rng_state")
def run_with_generator(
    op: Op, target: object, *args: Argument, rng_state: Argument, **kwargs: Argument
) -> Argument:
    key = op.temporary([2], torch.int32)
    draw = _drawing(key, op.node.target, _DRAW, rng_state=rng_state)
    return _run(op, _name_of(target), draw, key, *args, **kwargs)

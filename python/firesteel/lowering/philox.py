"""Random bits inside a kernel: Philox4x32-10 (Salmon et al., 2011), keyed at run time."""

from collections.abc import Callable, Sequence

import torch

from ..ir.kernel import Index
from ..ir.layout import is_dense
from ..ir.math import apply, where
from ..ir.plan import View
from ..ir.value import Value
from .draft import Decline
from .loop import Loop
from .op import Op

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

# From four random int32 words, the values of as many elements as they are enough for.
Sampler = Callable[[Sequence[Value]], Sequence[Value]]


def philox(counter: Sequence[Value], key: Sequence[Value]) -> list[Value]:
    """Make four random words from the four of a counter and the two of a key."""
    a, b, c, d = counter
    first, second = _MULTIPLIERS
    for number in range(_ROUNDS):
        low, high = (word + number * step for word, step in zip(key, _KEY_STEPS))
        a, b, c, d = (
            apply("mulhi", c, second) ^ b ^ low,
            c * second,
            apply("mulhi", a, first) ^ d ^ high,
            a * first,
        )
    return [a, b, c, d]


def fill(op: Op, target: View, key: View, per_call: int, sample: Sampler) -> View:
    """Fill a tensor. One call serves an element in each of `per_call` stretches, for plain runs."""
    if 0 in target.sizes:
        return target
    if not is_dense(target.sizes, target.strides):
        raise Decline
    count = target.numel
    stretch = (count + per_call - 1) // per_call
    loop = op.loop([stretch])
    (call,) = loop.index
    words = philox(_counter(loop, call), [loop.load(key, [word]) for word in range(2)])
    flat = target.restrided([count], [1])
    for number, value in zip(range(per_call), sample(words), strict=True):
        position = number * stretch + call
        loop.store(flat, value, [position], loop.less(position, count))
    return target


def word_for(loop: Loop, key: View, position: Index) -> Value:
    """Make a random word for one element, as a formula that can stand inside any kernel.

    Four neighbours share a call, which a GPU's thread makes once if it takes all of them.
    """
    words = philox(_counter(loop, position // 4), [loop.load(key, [word]) for word in range(2)])
    place = loop.value(position % 4, torch.int32)
    pairs = [where(place & 1 == 0, even, odd) for even, odd in (words[:2], words[2:])]
    return where(place < 2, *pairs)


def _counter(loop: Loop, call: Index) -> list[Value]:
    return [loop.value(word, torch.int32) for word in (call % 2**31, call // 2**31, 0, 0)]

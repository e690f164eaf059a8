"""The extension, given random and damaged input, returns or raises an ordinary exception.

A panic arrives as a `BaseException`, which nothing here catches.
"""

import collections
import itertools
import operator
import pickle
import random

import pytest

from firesteel._core import graph, index, pytree

REFUSALS = (ValueError, TypeError, OverflowError, ZeroDivisionError, KeyError, AttributeError)
EDGES = [sign * (2**bits + off) for bits in (31, 32, 62, 63) for off in (-1, 0) for sign in (1, -1)]
JUNK = [*EDGES, 2**64 - 1, -1, 0, 1, 2, 7, None, 0.5, "", "var", "mod", (), [], [0], {}, dict, list]


class Trials(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.outcomes = collections.Counter()

    def attempt(self, function, *args):
        try:
            result = function(*args)
        except REFUSALS:
            self.outcomes["refused"] += 1
            return None
        self.outcomes["accepted"] += 1
        return result

    def damaged(self, value):
        """With one part of it replaced, dropped or repeated."""
        if not isinstance(value, list | tuple) or not value or self.random() < 0.05:
            near = type(value) is int and self.random() < 0.6
            return value + self.choice((-2, -1, 1, 2)) if near else self.choice(JUNK)
        at = self.randrange(len(value))
        middle = self.choice([[], [value[at]] * 2, *[[self.damaged(value[at])]] * 6])
        return type(value)([*value[:at], *middle, *value[at + 1 :]])

    def attempt_damaged(self, function, *args):
        given = list(args)
        if self.random() < 0.5:
            at = self.randrange(len(args))
            given[at] = self.damaged(args[at])
        return self.attempt(function, *given)

    def some(self, count):
        return [self.randrange(count) for _ in range(self.randrange(3) if count else 0)]


def tables(trials):
    leaves, period = trials.randint(1, 3), trials.randint(1, 9)
    layer = [(trials.randrange(4), trials.some(5)) for _ in range(period)]
    rows = layer * trials.randrange(14)
    reads = [[max(leaves + at - 1 - n, 0) for n in back] for at, (_, back) in enumerate(rows)]
    offsets = [0, *itertools.accumulate(map(len, reads))]
    labels, values = [label for label, _ in rows], leaves + len(rows)
    columns = leaves, labels, offsets, [*itertools.chain(*reads)], trials.some(values)
    if table := trials.attempt_damaged(graph.Table, *columns):
        span = sorted(trials.randint(0, len(rows)) for _ in "12")
        trials.attempt_damaged(table.piece, *span)
        kinds = [trials.randrange(5) for _ in range(4)]
        together = [(at, at + 1) for at in trials.some(len(rows))]
        limits = trials.some(values), together
        found = trials.attempt_damaged(table.find_repeats, kinds, [0] * leaves, *limits)
        ends = [*itertools.chain(*found or ())]
        assert ends == sorted(ends)


def traces(trials):
    wiring = graph.Wiring()
    for row in range(6):
        trials.attempt_damaged(wiring.push, row, trials.some(row))
    trials.attempt_damaged(wiring.operands, trials.randrange(6))
    trials.attempt_damaged(wiring.needed, trials.some(6))
    numbers = [trials.choice([None, 0, 1, 2, *EDGES[:6]]) for _ in range(6)]
    trials.attempt_damaged(graph.seq_nr_owners, numbers, bytes(trials.choices((0, 1, 9), k=6)))


def trees(trials):
    def tree(depth):
        parts = [tree(depth - 1) for _ in range(trials.randrange(3))] if depth else []
        keyed = dict(enumerate(parts))
        kinds = [0, parts, tuple(parts), keyed, collections.deque(parts)]
        return trials.choice([*kinds, collections.OrderedDict(keyed)])

    original = tree(3)
    constructor, args = pytree.flatten(original, None)[1].__reduce__()
    if (spec := trials.attempt_damaged(constructor, *args)) is not None:
        trials.attempt(spec.unflatten, range(spec.num_leaves))
        trials.attempt(spec.flatten_up_to, original)
        for query in (repr, hash, pickle.dumps):
            trials.attempt(query, spec)


OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OPERATIONS += [index.minimum, index.maximum]


def expressions(trials):
    def number():
        return trials.choice(EDGES) if trials.random() < 0.25 else trials.randint(-4, 12)

    def kept(found):
        return [x for x in found if isinstance(x, index.Expr)]

    bounds = ([trials.choice([None, number()]) for _ in "12"] for _ in "st")
    sizes = kept(trials.attempt(index.symbol, name, *ends) for name, ends in zip("st", bounds))
    extents = [*sizes, number(), number(), 12]
    loops = kept(trials.attempt(index.var, name, trials.choice(extents)) for name in "ijk")
    leaves = [*sizes, *loops, index.symbol("n", 1)]
    pool = leaves.copy()

    def pick():
        return trials.choice(pool[-6:]) if trials.random() < 0.7 else number()

    for _ in range(12):
        pool += kept([trials.attempt(trials.choice(OPERATIONS), trials.choice(pool), pick())])
    last = pool[-1]
    assert pickle.loads(pickle.dumps(last)) == last
    restore, rows = last.__reduce__()
    pool += kept([trials.attempt(restore, trials.damaged(*rows))])
    for function, *args in [
        (index.bounds, pool[-1]),
        (index.proves_le, pick(), pick()),
        (index.proves_divisible, pick(), pick()),
        (index.stride, pick(), trials.choice(leaves)),
        (index.substitute, pick(), {trials.choice(leaves): pick()}),
        (index.evaluate, pick(), {leaf.name: number() for leaf in leaves}),
        (index.dot, [pick(), pick()], [pick(), pick()], pick()),
        (index.merge_dims, loops, pool[-2:]),
        (index.split_dims, loops, pool[-2:]),
        (lambda x: (str(x), x.args, -x), pool[-1]),
    ]:
        trials.attempt(function, *args)


@pytest.mark.parametrize("trial", [tables, traces, trees, expressions])
def test_no_input_causes_a_panic(trial):
    trials = Trials(0)
    for _ in range(1500):
        trial(trials)
    assert min(trials.outcomes["accepted"], trials.outcomes["refused"]) > 300

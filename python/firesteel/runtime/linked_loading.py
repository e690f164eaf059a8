"""The step from a linked call, which is data, to a callable."""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import Protocol

import torch

from .._compat.distributed.sharded import local_of
from .._compat.runtime import increment_versions, is_profiling
from .actions import Argument, Assign, Invoke
from .direct import Direct
from .expressions import FUNCTIONS, Apply, Variable
from .gathering import gatherer
from .linked import Fixed, Given, LinkedCall, Made, Operand, Sizes, SizeSource, Use
from .linking import Linker, name_of
from .loading import load_unwatched, runner_of
from .native import Aside
from .program import Program
from .prologue import JointMemo, Memo, WithPrologue
from .replay import Boxed, Replayer
from .training import TrainingReplayer
from .watching import FindWatcher, call_watched

Run = Callable[..., Sequence[object]]


class Runnable(Protocol):
    """A compiled block. `direct`, if it has one, does the same with less overhead."""

    @property
    def call(self) -> Run: ...

    @property
    def direct(self) -> Direct | None: ...

    @property
    def programs(self) -> Sequence[Program]: ...


def load_call(
    call: LinkedCall,
    blocks: Sequence[Runnable],
    watchers: Sequence[FindWatcher],
    always_watch: bool = False,
) -> Run:
    """Make the function that takes the call's arguments. There is a watcher for each use."""
    if _only_passes_on(call) and call.capture is None:
        run = _run_one(blocks[0], watchers[0], always_watch)
    else:
        run = _run_linked(call, blocks, watchers, always_watch)
    return _allocating(run, call.unallocated) if call.unallocated else run


def _only_passes_on(call: LinkedCall) -> bool:
    if len(call.uses) != 1 or call.held:
        return False
    arguments = tuple(map(Given, range(call.argument_count)))
    return call.uses[0].inputs == arguments and call.uses[0].outputs == call.results


def _run_one(block: Runnable, watcher: FindWatcher, always_watch: bool) -> Run:
    call, direct = block.call, block.direct

    def run_block(*args: object) -> Sequence[object]:
        return call_watched(watcher, call, *args) if always_watch or is_profiling() else call(*args)

    if direct is None or always_watch:
        return run_block
    bare = direct if direct.written or direct.marks or direct.opened else direct.run

    def run_directly(*args: object) -> Sequence[object]:
        return run_block(*args) if is_profiling() else bare([*args])

    return run_directly


def _run_linked(
    call: LinkedCall,
    blocks: Sequence[Runnable],
    watchers: Sequence[FindWatcher],
    always_watch: bool,
) -> Run:
    is_frozen = any(x.direct and isinstance(x.direct.run, WithPrologue) for x in blocks)

    def linked(watchers: Sequence[FindWatcher]) -> Boxed:
        return load_unwatched(_LiveLinker(call, blocks, watchers).program(), is_frozen)

    watched = functools.cache(lambda: linked(watchers))
    plain = watched() if always_watch else linked(())
    gather, capture = gatherer(call), call.capture

    def run_blocks(*args: object) -> Sequence[object]:
        return (watched() if is_profiling() else plain)(gather(args))

    if capture is None:
        return run_blocks
    replayer = (TrainingReplayer if call.trains else Replayer)(
        lambda inputs: (watched() if is_profiling() else plain)([*inputs]), capture
    )
    written = sorted(capture.written)

    def replay_blocks(*args: object) -> Sequence[object]:
        inputs = gather(args)
        if written:
            increment_versions([inputs[at] for at in written])
        return tuple(replayer(inputs))

    return replay_blocks


def _allocating(run: Run, places: frozenset[int]) -> Run:
    return lambda *args: run(*[x.clone() if at in places else x for at, x in enumerate(args)])


class _LiveLinker(Linker):
    """Links blocks that this process has loaded. The program takes what `gatherer` gives."""

    def __init__(
        self, call: LinkedCall, blocks: Sequence[Runnable], watchers: Sequence[FindWatcher] = ()
    ) -> None:
        super().__init__(call)
        self._blocks, self._watchers = blocks, watchers
        self._inputs = [f"input{at}" for at in range(call.argument_count + len(call.held))]
        self._given = set(map(Variable, self._inputs))
        self._numbers = count()
        self._returned = {x for x in call.results if type(x) is Made}
        self._computed: dict[Apply | Sizes, Variable] = {}
        # Whether a kernel that is yet to run may write an input, and whether anything may have.
        self._has_written = self._may_have_written = False
        # The recipes that are looked up as the call starts, each with its weights and results.
        self._early: list[tuple[Memo, list[Argument], tuple[str, ...]]] = []

    def program(self) -> Program:
        self.write_uses()
        if self._early:
            memos, weights, names = zip(*self._early)
            lookup = self._constant(Aside(JointMemo(memos, [*map(len, weights)]).results))
            self.actions.insert(0, Invoke(lookup, ([*chain(*weights)],), {}, (*chain(*names),)))
        outputs = tuple(map(self.operand, self.call.results))
        return Program(tuple(self._inputs), tuple(self.actions), outputs, self.constants)

    def _measure(self, name: str, source: SizeSource) -> None:
        given = Variable(self._inputs[source.position])
        if source.query is None:
            self.actions.append(Assign(name, given))
        else:
            dims = () if source.dim is None else (source.dim,)
            self._aside(operator.methodcaller(source.query, *dims), name, given)

    def _outside(self, operand: Given | Fixed) -> Argument:
        if isinstance(operand, Given):
            return Variable(self._inputs[operand.position])
        return self._constant(operand.value)

    def operand(self, operand: Operand) -> Argument:
        """Python computes each size, once, since those of a nested tensor are no integers."""
        if type(operand) is Given:
            return self._outside(operand)
        if isinstance(operand, Apply):
            return self._compute(operand, FUNCTIONS[operand.function], operand.operands)
        if isinstance(operand, Sizes) and operand.kind is not tuple:
            return self._compute(operand, operand.kind, (Sizes(operand.items),))
        return super().operand(operand)

    def _compute(
        self, size: Apply | Sizes, function: Callable[..., object], operands: Sequence[Operand]
    ) -> Variable:
        if size not in self._computed:
            args = [*map(self.operand, operands)]
            self._computed[size] = Variable(name := f"computed{len(self._computed)}")
            self._aside(function, name, *args)
        return self._computed[size]

    def _use(self, number: int, use: Use, dead: tuple[str, ...]) -> None:
        block, args = self._blocks[use.block], [*map(self.operand, use.inputs)]
        results = tuple(map(name_of, use.outputs)) or None
        direct, callee = block.direct, block.direct or block.call
        if self._watchers:
            callee = functools.partial(call_watched, self._watchers[number], callee)
        elif direct is not None and self._enter_directly(direct, use, args, dead):
            self._has_written |= bool(block.programs[0].written)
            return
        self._may_have_written = True
        if direct is None:
            self.invoke(self._constant(callee), results, *args)
            self._drop(dead)
        else:
            # It empties its list, and so frees each value after its last use.
            self._aside(list, "box", tuple(args))
            self._drop(dead)
            self.invoke(self._constant(callee), results, Variable("box"))

    def _enter_directly(
        self, direct: Direct, use: Use, args: list[Argument], dead: tuple[str, ...]
    ) -> bool:
        """Have the runner go on into the block's program, unless Python has to run that."""
        run = direct.run
        run, memos = (run.run, run.memos) if isinstance(run, WithPrologue) else (run, [])
        if (runner := runner_of(run)) is None:
            return False
        if direct.written:
            self._aside(increment_versions, None, [args[at] for at in direct.written])
        sources = [*use.inputs]
        for at, paths in sorted(direct.opened.items(), reverse=True):
            names = tuple([f"inner{at}_{number}" for number in range(len(paths))])
            getter = self._constant(Aside(operator.attrgetter(*paths)))
            self.invoke(getter, names if len(names) > 1 else names[0], args[at])
            args[at : at + 1] = map(Variable, names)
            sources[at : at + 1] = [sources[at]] * len(names)
            dead += names
        for memo, recipe in memos:
            names = tuple([f"frozen{next(self._numbers)}" for _ in recipe.results])
            weights = [args[at] for at in recipe.weights]
            is_made = any(type(sources[at]) is Made for at in recipe.weights)
            is_given = all(map(self._given.__contains__, weights))
            if is_given and not (self._has_written or self._may_have_written):
                self._early.append((memo, weights, names))
            else:
                # It reads the weights, which a kernel that is yet to run might write.
                function = memo.results if self._has_written or is_made else Aside(memo.results)
                self.invoke(self._constant(function), names, weights)
            args += map(Variable, names)
            dead += names
        self.enter(self._constant(runner), args, tuple(map(name_of, use.outputs)) or None, dead)
        for at, mark in direct.marks:
            if use.outputs[at] in self._returned:
                self._aside(mark, None, self.operand(use.outputs[at]))
        return True

    def _restride(self, name: str, strides: Sizes | None) -> None:
        if strides is None:
            self.invoke(self._constant(_with_contiguous_shard), name, Variable(name))
        else:
            super()._restride(name, strides)

    def _aside(self, function: Callable[..., object], result: str | None, *args: Argument) -> None:
        self.invoke(self._constant(Aside(function)), result, *args)

    def _constant(self, value: object) -> Variable:
        return self.named(f"constant{len(self.constants)}", value)


def _with_contiguous_shard(x: torch.Tensor) -> torch.Tensor:
    return x if local_of(x).is_contiguous() else x.clone(memory_format=torch.contiguous_format)

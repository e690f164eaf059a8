"""The step from a linked call, which is data, to a callable."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from .._compat.distributed.sharded import local_of
from .._compat.runtime import is_profiling
from .expressions import FUNCTIONS, Apply, Variable
from .linked import Fixed, Given, Held, LinkedCall, Made, Operand, Sizes, Use
from .replay import Boxed, Capture, Replayer
from .tensors import with_strides
from .training import TrainingReplayer
from .watching import FindWatcher, call_watched

Run = Callable[..., Sequence[object]]


class Runnable(Protocol):
    """A compiled block. `direct`, if it has one, does the same with less overhead."""

    @property
    def call(self) -> Run: ...

    @property
    def direct(self) -> Boxed | None: ...


def load_call(
    call: LinkedCall,
    blocks: Sequence[Runnable],
    watchers: Sequence[FindWatcher],
    always_watch: bool = False,
) -> Run:
    """Make the function that takes the call's arguments. There is a watcher for each use."""
    if _only_passes_on(call):
        run = _run_one(blocks[0], watchers[0], always_watch)
    else:
        run = _Writer(call, fetches=call.capture is None).function(blocks, watchers, always_watch)
    if call.capture is not None:
        run = _replayed(run, call, call.capture)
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

    def run_directly(*args: object) -> Sequence[object]:
        return run_block(*args) if is_profiling() else direct([*args])

    return run_directly


def _replayed(run: Run, call: LinkedCall, capture: Capture) -> Run:
    replayer = (TrainingReplayer if call.trains else Replayer)(lambda args: run(*args), capture)
    gather, written = _Writer(call, fetches=True).gatherer(), sorted(capture.written)

    def replay_blocks(*args: object) -> Sequence[object]:
        inputs = gather(*args) if call.held else [*args]
        if written:
            torch.autograd.graph.increment_version([inputs[at] for at in written])  # type: ignore[misc]
        return tuple(replayer(inputs))

    return replay_blocks


def _allocating(run: Run, places: frozenset[int]) -> Run:
    return lambda *args: run(*[x.clone() if at in places else x for at, x in enumerate(args)])


class _Writer:
    """Writes straight-line Python that holds only names made here. All else is in its globals."""

    def __init__(self, call: LinkedCall, fetches: bool) -> None:
        """Unless it `fetches` the held tensors from their layers, it takes them as arguments."""
        self._call = call
        self._fetches = fetches
        self._names: dict[str, object] = {"with_strides": with_strides}
        self._symbols = {name: f"size_{at}" for at, name in enumerate(call.symbols)}

    def gatherer(self) -> Callable[..., list[object]]:
        """Make the function from the arguments to a list with the held tensors and no layer."""
        call = self._call
        layers = {held.layer for held in call.held}
        count = call.argument_count + len(call.held)
        items = ["None" if at in layers else self._operand(Given(at)) for at in range(count)]
        return eval(f"lambda *args: [{', '.join(items)}]", self._names)

    def function(
        self, blocks: Sequence[Runnable], watchers: Sequence[FindWatcher], always_watch: bool
    ) -> Run:
        """Define the same code twice, the second time with its blocks watched."""
        call, watched = self._call, {}
        lines = ["if must_watch(): return run_watched(*args)"]
        for name, (position, query, dim) in call.symbols.items():
            asked = f".{query}({'' if dim is None else dim})" if query else ""
            lines.append(f"{self._symbols[name]} = args[{position}]{asked}")
        for use, watcher, (read, unread) in zip(call.uses, watchers, last_needs(call)):
            block = blocks[use.block]
            callee = block.direct or block.call
            name = self._constant(callee)
            watched[name] = functools.partial(call_watched, watcher, callee)
            targets = f"{self._listed(use.outputs)} = " if use.outputs else ""
            # Each value is dropped as it is handed to its last reader.
            lines += [f"box = [{self._listed(use.inputs)}]", *self._dropping(read)]
            lines.append(f"{targets}{name}({'box' if block.direct else '*box'})")
            lines += [*self._dropping(unread), *self._stride_checks(use)]
        lines.append(f"return ({self._listed(call.results)})")
        body = "".join(f"    {line}\n" for line in lines)
        code = compile(f"def run_blocks(*args):\n{body}", "<firesteel blocks>", "exec")

        def define(names: dict[str, object]) -> Run:
            exec(code, namespace := self._names | names)
            return namespace.pop("run_blocks")  # type: ignore[return-value]

        run_watched = define({**watched, "must_watch": lambda: False})
        if always_watch:
            return run_watched
        return define({"must_watch": is_profiling, "run_watched": run_watched})

    def _dropping(self, values: Sequence[Made]) -> list[str]:
        return [f"del {self._listed(values)}"] if values else []

    def _stride_checks(self, use: Use) -> list[str]:
        """Readers were compiled for eager's strides, which a view of a result may lack."""
        lines = []
        for value, sizes in use.strides:
            name = self._operand(value)
            if sizes is None:
                lines.append(f"{name} = {self._constant(_with_contiguous_shard)}({name})")
            else:
                wanted = self._operand(sizes)
                lines.append(
                    f"if {name}.stride() != {wanted}: {name} = with_strides({name}, {wanted})"
                )
        return lines

    def _listed(self, operands: Sequence[Operand]) -> str:
        return "".join([f"{self._operand(operand)}, " for operand in operands])

    def _operand(self, operand: Operand) -> str:
        match operand:
            case Given(position) if self._fetches and position >= self._call.argument_count:
                return self._fetch(self._call.held[position - self._call.argument_count])
            case Given(position):
                return f"args[{position}]"
            case Made(number):
                return f"value_{number}"
            case Sizes(items, kind):
                listed = f"({self._listed(items)})"
                return listed if kind is tuple else f"{self._constant(kind)}({listed})"
            case Variable(name):
                return self._symbols[name]
            case Apply(function, operands):
                return f"{self._constant(FUNCTIONS[function])}({self._listed(operands)})"
            case Fixed(value):
                return self._constant(value)
        return repr(operand) if type(operand) is int else self._constant(operand)

    def _fetch(self, held: Held) -> str:
        text = f"args[{held.layer}]"
        for kind, key in held.path:
            if kind == "item":
                text += f"[{ascii(key) if type(key) is str else self._constant(key)}]"
            elif kind == "attribute":
                text += f".{key}"
            else:
                text = f"{self._constant(key.__get__)}({text})"
        return text

    def _constant(self, value: object) -> str:
        name = f"constant_{len(self._names)}"
        self._names[name] = value
        return name


def last_needs(call: LinkedCall) -> list[tuple[list[Made], list[Made]]]:
    """For each use: the values that it is the last to read, and its results that nothing reads."""
    needed = {x for x in call.results if type(x) is Made}
    found = []
    for use in reversed(call.uses):
        unread = [x for x in use.outputs if x not in needed]
        read = [*dict.fromkeys(x for x in use.inputs if type(x) is Made and x not in needed)]
        needed.update(read)
        found.append((read, unread))
    return found[::-1]


def _with_contiguous_shard(x: torch.Tensor) -> torch.Tensor:
    return x if local_of(x).is_contiguous() else x.clone(memory_format=torch.contiguous_format)

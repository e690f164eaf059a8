"""Getting one block compiled, from the disk cache if it is there."""

import logging
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .._compat.aot.aot_autograd import Record, flatten_graph_inputs
from .._compat.aot.differentiable_backward import hand_over_to
from .._compat.aot.missing_gradients import leave_out_unreached
from .._compat.aot.unfilled_gradients import leave_unfilled
from .._compat.dynamo.shape_guards import tracing_context
from .._compat.global_state import any_autocast_is_on
from .._compat.tensors.examples import plain_tensors, storage_of
from ..cache.key import DiskKey
from ..cache.misses import log_miss
from ..context.options import Options
from ..context.session import Session
from ..runtime import Program
from ..runtime.direct import Direct
from . import entries
from .backlog import Backlog
from .derivatives.calls import Derivatives
from .derivatives.origin import Holding, Origin
from .guards import Guards, GuardWatch, SameSymbols
from .keeping.ways import Ways
from .ranks import SharedPrograms, is_sharded

log = logging.getLogger(__name__)

_TORCH_OPS = ("aten.", "prims.")


class StoredBlock(NamedTuple):
    """All that it takes to run a block in another process, in a frame with the same guards."""

    record: bytes
    is_direct: bool


@dataclass(frozen=True, slots=True)
class CompiledBlock:
    call: Callable[..., Sequence[object]]
    direct: Direct | None
    # The inference program, or the forward and the backward.
    programs: tuple[Program, ...]
    # None if the block is right only for the inputs that it was traced with.
    guards: Guards | SameSymbols | None
    # Whether `call` takes its program's own inputs, and it and its backward only run programs.
    only_launches: bool = False
    # Of the gradient of each input, if DTensors are trained.
    gradient_placements: tuple[object, ...] = ()
    # Under a memory budget, what it keeps for backward.
    ways: Ways | None = None
    stored: StoredBlock | None = None

    def admits(self, example_inputs: Sequence[object]) -> bool:
        with tracing_context(example_inputs):
            if self.guards is None or not self.guards.hold_for(example_inputs):
                return False
            self.guards.install(example_inputs)
        return True


# Waits for the block's kernels, and stores it.
StartedBlock = Callable[[], CompiledBlock]


def start_block(
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    key: bytes | None,
    options: Options,
    session: Session,
    backlog: Backlog,
    weights: frozenset[int] = frozenset(),
) -> StartedBlock:
    with tracing_context(example_inputs):
        if any(isinstance(x, (list, tuple, dict)) for x in example_inputs):
            rest = ready(_compile_with_nested_inputs(gm, example_inputs, options, session))
        else:
            rest = _find_or_trace(gm, example_inputs, key, options, session, backlog, weights)

    def finish() -> CompiledBlock:
        with tracing_context(example_inputs):
            block = rest()
        _count_programs(block, session)
        return block

    return backlog.add(finish)


def ready(block: CompiledBlock) -> StartedBlock:
    return lambda: block


def load_block(stored: StoredBlock, session: Session) -> CompiledBlock:
    """Load a block of a stored frame, unless another frame has loaded it."""
    if stored not in session.blocks:
        record: Record = pickle.loads(stored.record)
        _load(record, session)
        call = record.wrap(torch.nn.Module())
        _adapt_node(record, session)
        block = _assemble(call, record, None, not stored.is_direct)
        session.blocks[stored] = block
        session.recorder.add(unique_blocks=1, cache_hits=1)
        _count_programs(block, session)
    return session.blocks[stored]


def _count_programs(block: CompiledBlock, session: Session) -> None:
    for program in block.programs:
        session.recorder.add(
            kernels=program.kernel_count,
            fallback_ops=program.fallback_ops,
            library_ops=program.library_ops,
        )


def _find_or_trace(
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[object],
    key: bytes | None,
    options: Options,
    session: Session,
    backlog: Backlog,
    weights: frozenset[int],
) -> StartedBlock:
    recorder = session.recorder
    with recorder.phase("cache"):
        if reason := entries.reason_against_the_cache(options, session):
            log.debug("no disk cache: %s", reason)
        disk_key = None if reason else entries.block_key(gm, example_inputs, key, options)
        block = shared = None
        if disk_key is not None:
            block = _find(disk_key, gm, example_inputs, session)
            if block is None and is_sharded(gm, example_inputs):
                backlog.finish()  # Ranks trace side by side, so a turn lasts for one block.
                shared = SharedPrograms(disk_key, backlog)
            elif block is None:
                backlog.take_turn(disk_key.name)
                block = _find(disk_key, gm, example_inputs, session)
        if block is not None:
            log.debug("block %s is in the disk cache", disk_key)
            recorder.add(cache_hits=1)
            return ready(block)
        if disk_key is not None:
            log_miss("block", disk_key)
        assembled, record = _trace(gm, example_inputs, options, session, weights, shared)
        log.debug("compiled block %s", disk_key or "without the disk cache")
        was_compiled = shared is None or shared.compiled_any
        recorder.add(cache_hits=int(not was_compiled), cache_misses=int(was_compiled))
        if shared is not None:
            backlog.finish()

    def stored() -> CompiledBlock:
        block = assembled()
        if disk_key is None or record.merges_inputs():
            return block
        with recorder.phase("cache"):
            pickled = entries.pickled(disk_key, record)
            if isinstance(block.guards, Guards):
                entries.store(disk_key, entries.pickled(disk_key, block.guards), pickled)
        return _with_stored_form(block, record, pickled)

    return stored


def _with_stored_form(block: CompiledBlock, record: Record, pickled: bytes | None) -> CompiledBlock:
    if pickled is None or record.takes_its_modules_tensors():
        return block
    return replace(block, stored=StoredBlock(pickled, block.direct is not None))


def _find(
    disk_key: DiskKey, gm: torch.fx.GraphModule, example_inputs: Sequence[object], session: Session
) -> CompiledBlock | None:
    for guards, record, pickled in entries.matching(disk_key, example_inputs):
        try:
            _load(record, session)
            call = record.wrap(gm)
        except Exception:
            # Compiling afresh either works or fails with a better message.
            log.debug("cannot load cache entry %s", disk_key, exc_info=True)
            continue
        _adapt_node(record, session)
        guards.install(example_inputs)
        block = _assemble(call, record, guards, _is_recorded(example_inputs))
        return _with_stored_form(block, record, pickled)
    return None


def _trace(
    module: torch.nn.Module,
    example_inputs: Sequence[object],
    options: Options,
    session: Session,
    weights: frozenset[int] = frozenset(),
    shared: SharedPrograms | None = None,
) -> tuple[StartedBlock, Record]:
    # Only a miss pays for importing the compiler.
    with session.recorder.phase("import"):
        from .tracing import trace_and_compile

    watch = GuardWatch(example_inputs)
    call, record = trace_and_compile(module, example_inputs, options, session, weights, shared)
    _adapt_node(record, session)
    guards = None if _writes_to_shared_memory(record, example_inputs) else watch.finish()

    def assembled() -> CompiledBlock:
        _load(record, session)
        return _assemble(call, record, guards, _is_recorded(example_inputs))

    return assembled, record


def _compile_with_nested_inputs(
    gm: torch.fx.GraphModule, example_inputs: Sequence[object], options: Options, session: Session
) -> CompiledBlock:
    """Compiled autograd passes its tensors in a list."""
    programs: list[Program] = []

    def compile_flat(module: torch.nn.Module, flat_inputs: Sequence[object]) -> Any:
        assembled, _ = _trace(module, flat_inputs, options, session)
        block = assembled()
        programs.extend(block.programs)
        return block.call

    call = flatten_graph_inputs(gm, example_inputs, compile_flat)
    session.recorder.add(cache_misses=1)
    return CompiledBlock(call, None, tuple(programs), None)


def _load(record: Record, session: Session) -> None:
    with session.recorder.phase("load"):
        for graph in record.graphs:
            graph.load()


def _is_recorded(example_inputs: Sequence[object]) -> bool:
    """Whether autograd would record a call on these."""
    tensors = (x for x in example_inputs if isinstance(x, torch.Tensor))
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _assemble(
    call: Callable[..., Sequence[object]],
    record: Record,
    guards: Guards | SameSymbols | None,
    needs_wrappers: bool,
) -> CompiledBlock:
    programs = tuple(graph.program for graph in record.graphs)
    # The wrappers turn autograd off for a user's op, and check its results on the first call.
    calls_users = any(not op.startswith(_TORCH_OPS) for op in programs[0].fallback_ops)
    is_bare = not (needs_wrappers or any_autocast_is_on() or calls_users)
    chores = record.chores() if is_bare else None
    direct = None if chores is None else Direct(record.graphs[0].run, *chores)
    return CompiledBlock(
        call,
        direct,
        programs,
        guards,
        record.only_launches(),
        record.gradient_placements(),
        record.graphs[0].ways,
    )


def _adapt_node(record: Record, session: Session) -> None:
    """Change the autograd function that was just made for a record, before another is made."""
    if reach := record.graphs[-1].reach:
        hand_over_to(Derivatives(_origin(record), session))
        leave_out_unreached(reach.output_count, reach.results)
        if lean := record.graphs[-1].lean:
            leave_unfilled(reach.output_count, lean.outputs)


def _origin(record: Record) -> Origin:
    if record.has_subclasses():
        return Origin(Holding(), "it takes or returns a tensor subclass")
    if record.merges_inputs():
        return Origin(Holding(), "it writes to inputs that share memory")
    origin: Origin = record.graphs[0].origin
    return origin


def _writes_to_shared_memory(record: Record, example_inputs: Sequence[object]) -> bool:
    """Then the trace depends on just how the inputs overlap, which no guard of ours describes."""
    if record.merges_inputs():
        return True
    written = record.written_inputs()
    if not written:
        return False
    storages = [
        {storage_of(part) for part in plain_tensors(x)} - {None}
        if isinstance(x, torch.Tensor)
        else set()
        for x in example_inputs
    ]
    owners = Counter(storage for owned in storages for storage in owned)
    return any(owners[storage] > 1 for position in written for storage in storages[position])

"""The one way from a graph to running code, whichever front end made the graph."""

import functools
from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from ._compat.distributed import redistribution
from ._compat.dynamo.frames import compile_lock
from ._compat.dynamo.guards import guard_flushed_denormals
from ._compat.dynamo.switches import switches_kept
from .aot import CompiledBlock
from .aot.call import CompiledCall
from .blocks import dtensors
from .blocks.budget import block_options, within_budget
from .blocks.compiler import BlockTable, OtherBackend, OwnTable, compile_blocks, sites_of
from .blocks.cuda_graph import is_training, joint_capture
from .blocks.instances import instances_of
from .blocks.layers import graphs_in, run_eagerly
from .blocks.logits import drop_logits
from .blocks.overlaps import guarding_overlaps
from .blocks.partition import Partition, find_partition
from .blocks.streams import compile_on_one_stream
from .context.collector import collection_postponed
from .context.options import Options
from .context.session import Session
from .profiling.places import Places, Sites
from .runtime.linked_loading import Run


def compile_call(
    gm: GraphModule, example_inputs: Sequence[object], options: Options, session: Session
) -> tuple[Run, CompiledCall | None]:
    """Compile a graph. Give the function that runs it and, if data says all that it does, that."""
    recorder, table = session.recorder, OwnTable(block_options(options), session)
    made: list[tuple[Run, CompiledCall]] = []

    def compile_kernels() -> Run:
        with recorder.phase("blocks"):
            made.append(_compile(gm, example_inputs, options, session, table))
        return made[0][0]

    # A guard of redistributions judges what runs. Tracing backward is not a run of it.
    quiet = redistribution.listening(None)
    with compile_lock, recorder.phase("other"), collection_postponed(), quiet, switches_kept(gm):
        run = compile_on_one_stream(gm, compile_kernels)
        if any(map(redistribution.has_dtensors, graphs_in(gm))):
            run = redistribution.announcing(functools.partial(run_eagerly, gm), run)
    guard_flushed_denormals()
    ((plain, compiled),) = made
    recorder.add(graphs=1, blocks=len(compiled.call.uses))
    return run, compiled if run is plain else None


def compile_with_backend(
    gm: GraphModule,
    example_inputs: Sequence[object],
    backend: Callable[[GraphModule, list[object]], Run],
) -> Run:
    """Cut a graph at its calls of layers alone, and have another backend compile the blocks."""
    options = Options(reuse_blocks=False)
    return _compile(gm, example_inputs, options, Session(), OtherBackend(backend))[0]


def _compile(
    gm: GraphModule,
    example_inputs: Sequence[object],
    options: Options,
    session: Session,
    table: BlockTable,
) -> tuple[Run, CompiledCall]:
    if options.drop_logits:
        drop_logits(gm)
    partition = find_partition(gm, example_inputs, options)
    blocks = compile_blocks(partition.blocks, table)
    if not dtensors.gradients_fit([(x.flat, x.piece) for x in partition.blocks], blocks):
        partition = find_partition(gm, example_inputs, options, dtensors_cross=False)
        blocks = compile_blocks(partition.blocks, table)
    partition, blocks = within_budget(
        gm, example_inputs, partition, blocks, table, options, session
    )
    observer = session.observer
    if observer is not None:
        observer.cut(instances_of(partition, blocks))
    is_watched = observer is not None or options.check_kernels
    compiled = _link(partition, blocks, options.uses_cuda_graphs and not is_watched)
    run = guarding_overlaps(compiled.load(observer, is_watched), partition.flat)
    return run, compiled


def _link(partition: Partition, blocks: Sequence[CompiledBlock], replays: bool) -> CompiledCall:
    call, sites = partition.call, [Sites.of(sites_of(block)) for block in partition.blocks]
    places = [Places(sites[use.block], layer) for use, layer in zip(call.uses, partition.layers)]
    if replays:
        call = call._replace(capture=joint_capture(partition, blocks), trains=is_training(blocks))
    distinct = {id(block): block for block in blocks}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    uses = tuple(use._replace(block=numbers[id(blocks[use.block])]) for use in call.uses)
    return CompiledCall(call._replace(uses=uses), tuple(distinct.values()), tuple(places))

"""Compiling a block afresh: AOTAutograd splits it into ATen graphs, and the pipeline takes each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch.fx import GraphModule

from .. import pipeline
from .._compat.aot import aot_autograd
from .._compat.aot.backward_origins import matching_with
from .._compat.dynamo.shape_guards import symbolic_scalars
from .._compat.dynamo.weights import traced_positions
from ..context.job import Job
from ..context.options import Options
from ..context.session import Session
from ..graph.provenance import attribute_backward
from ..runtime import Program
from . import layouts
from .derivatives.noting import Notes
from .gates import add_gates
from .graphs import LeanBackward, ProgramGraph
from .keeping.survey import Survey
from .keeping.ways import BlockOptions
from .lean import lean_backward
from .partition import partition
from .ranks import SharedPrograms


def trace_and_compile(
    module: torch.nn.Module,
    example_inputs: Sequence[object],
    options: Options,
    session: Session,
    weights: frozenset[int],
    shared: SharedPrograms | None = None,
) -> tuple[Callable[..., Sequence[object]], aot_autograd.Record]:
    promised, targets = layouts.promised_outputs(module), pipeline.targets_for(options)
    # Watchers want each kernel's text, and kernels that are timed want the machine to themselves.
    is_watched = session.observer is not None or options.check_kernels
    builds_aside = not (is_watched or shared or options.mode.startswith("max-autotune"))
    notes, survey = Notes(module, example_inputs, options), None
    if isinstance(options, BlockOptions):
        survey = Survey(options.price, symbolic_scalars(example_inputs), targets)

    def compile_graph(
        graph: GraphModule, role: Literal["inference", "forward", "backward"]
    ) -> ProgramGraph:
        donated: frozenset[int] = frozenset()
        reach = None
        if role == "backward":
            donated = layouts.overwritable(graph, aot_autograd.take_donated_inputs())
            reach = add_gates(graph)
        elif promised:
            places = aot_autograd.fresh_outputs().items()
            wanted = {at: promised[index] for index, at in places}
            layouts.keep_promised_strides(graph, wanted, aot_autograd.visible_output_count())
        job = Job(options, role, donated, session.recorder, session.kernels, session.observer)
        job = replace(job, builds_aside=builds_aside)
        if weights and role == "inference":
            job = replace(job, weights=traced_positions(graph.graph, weights))
        with session.recorder.phase("other"):
            lean = lean_backward(graph) if role == "backward" else None
            program = program_of(graph, job)
            if lean is None:
                ways = survey.ways if survey and role == "forward" else None
                origin = notes.origin() if role == "forward" else None
                return ProgramGraph(program, donated, reach, ways=ways, origin=origin)
            lean_graph, outputs, positions = lean
            usual = LeanBackward(program_of(lean_graph, job), outputs, positions)
            return ProgramGraph(program, donated, reach, usual)

    def program_of(graph: GraphModule, job: Job) -> Program:
        if shared is not None:
            return shared.program(graph, job, pipeline.compile_graph)
        return pipeline.compile_graph(graph, job)

    with session.recorder.phase("import"):
        decompositions = pipeline.decompositions()
    draws = aot_autograd.keeping_unused_draws(options.eager_random)
    with session.recorder.phase("aot_autograd"), matching_with(attribute_backward), draws:
        split = partial(partition, targets=targets, notes=notes, survey=survey)
        return aot_autograd.trace(module, example_inputs, compile_graph, split, decompositions)

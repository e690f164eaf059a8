"""An ATen graph in, a Program out. This file alone knows the stages and their order."""

import dataclasses
from functools import partial

from torch.fx import GraphModule

from ._compat.ops.operators import operator_name
from .context.job import SITE, Job
from .graph.passes import run_passes
from .ir.dump import Dump
from .lowering.called import is_called, packable_weights
from .lowering.decompositions import decompositions
from .lowering.driver import lower
from .runtime import Program
from .schedule import schedule
from .targets.capture import study_capture
from .targets.choice import targets_for, with_own_kernels
from .targets.kernels import compile_launches
from .targets.launcher import write_program

__all__ = ["compile_graph", "decompositions", "targets_for"]


def compile_graph(gm: GraphModule, job: Job) -> Program:
    # Saved-tensor hooks may hand backward a tensor in another layout than forward saved.
    return _compile(gm, job, trust_inputs=job.role != "backward")


def _compile(gm: GraphModule, job: Job, trust_inputs: bool) -> Program:
    def compile_subgraph(subgraph: GraphModule) -> Program:
        inner = Job(job.options, job.role, frozenset(), job.recorder, job.kernels, job.observer)
        return _compile(subgraph, inner, trust_inputs=False)

    options, targets = job.options, targets_for(job.options)
    dump, phase = Dump(job.role), job.recorder.phase
    with phase("passes"):
        prologue = run_passes(gm, job, targets, is_called, packable_weights)
        dump.graph(gm)
    with phase("lowering"):
        plan = lower(gm, options, targets, compile_subgraph)
        dump.plan("2-lowered", plan)
    with phase("scheduling"):
        own_kernels = partial(with_own_kernels, targets=targets, compiled=job.kernels)
        plan = schedule(plan, targets, job.donated, own_kernels)
        dump.plan("3-scheduled", plan)
    with phase("codegen"):
        aside = job.builds_aside and not dump.is_on
        code = compile_launches(plan, options, targets, job.kernels, aside)
        program = _described(write_program(plan, code.launches, trust_inputs), gm, job)
        program = dataclasses.replace(program, prologue=prologue)
        if options.uses_cuda_graphs or job.observer is not None:
            program = dataclasses.replace(program, capture=study_capture(plan, gm, job.donated))
        dump.code(code.texts, program)
    if job.observer is not None:
        job.observer.compiled(program, gm, plan, code.texts)
    return program


def _described(program: Program, gm: GraphModule, job: Job) -> Program:
    """Adds what a watcher needs to say where the program's steps come from."""
    used = {name for step in program.steps for name in step.nodes}
    nodes = {
        node.name: (operator_name(node.target), (node.meta.get("custom") or {}).get(SITE))
        for node in gm.graph.nodes
        if node.name in used
    }
    is_watched = job.observer is not None or job.options.check_kernels
    return dataclasses.replace(program, role=job.role, nodes=nodes, is_always_watched=is_watched)

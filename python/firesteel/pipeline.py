"""An ATen graph in, a Program out. This file alone knows the stages and their order."""

import dataclasses

from torch.fx import GraphModule

from .dump import Dump
from .graph.passes import run_passes
from .job import Job
from .lowering.decompositions import decompositions
from .lowering.driver import lower
from .runtime import Program
from .schedule import schedule
from .targets.kernels import compile_launches
from .targets.launcher import write_program

__all__ = ["compile_graph", "decompositions"]


def compile_graph(gm: GraphModule, job: Job) -> Program:
    # Saved-tensor hooks may hand backward a tensor in another layout than forward saved.
    return _compile(gm, job, trust_inputs=job.role != "backward")


def _compile(gm: GraphModule, job: Job, trust_inputs: bool) -> Program:
    def compile_subgraph(subgraph: GraphModule) -> Program:
        return _compile(subgraph, dataclasses.replace(job, donated=frozenset()), trust_inputs=False)

    dump = Dump(job.role)
    phase = job.recorder.phase
    with phase("passes"):
        run_passes(gm, job)
        dump.graph(gm)
    with phase("lowering"):
        plan = lower(gm, job.options, compile_subgraph)
        dump.plan("2-lowered", plan)
    with phase("scheduling"):
        plan = schedule(plan, job.donated)
        dump.plan("3-scheduled", plan)
    with phase("codegen"):
        launches, kernel_texts = compile_launches(plan, job.options, job.kernels)
        program = write_program(plan, launches, trust_inputs)
        dump.code(kernel_texts, program)
    return program

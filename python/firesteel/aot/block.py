"""Compiling one block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition

from ..job import Job
from ..options import Options
from ..session import Session


@dataclass(frozen=True, slots=True)
class CompiledBlock:
    call: Callable[..., Sequence[Any]]
    direct: Callable[[list[Any]], Sequence[Any]] | None

    def admits(self, example_inputs: Sequence[Any]) -> bool:
        return not any(isinstance(x, torch.SymInt) for x in example_inputs)


def compile_block(
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    key: bytes | None,
    options: Options,
    session: Session,
) -> CompiledBlock:
    from .. import pipeline, runtime

    def compiler(role: Any) -> Any:
        def compile_graph(graph: torch.fx.GraphModule, _: Any) -> Any:
            job = Job(options, role, frozenset(), session.recorder, session.kernels)
            program = pipeline.compile_graph(graph, job)
            session.recorder.add(
                kernels=program.kernel_count,
                fallback_ops=program.fallback_ops,
                library_ops=program.library_ops,
            )
            loaded = runtime.load(program)

            def run(args: list[Any]) -> Any:
                return loaded(args)

            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return compile_graph

    with config.patch(cse=False, force_non_lazy_backward_lowering=True):
        call = aot_module_simplified(
            gm,
            example_inputs,
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=min_cut_rematerialization_partition,
            decompositions=pipeline.decompositions(),
            keep_inference_input_mutations=True,
        )
    return CompiledBlock(call, None)

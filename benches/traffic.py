"""The bytes that a 7B-class decoder layer's generated kernels move on an H100, beside Inductor's.

    python -m benches.traffic

It needs no GPU: both compilers plan for fake CUDA tensors, and nothing runs. Matmuls and attention
are left out. Each compiler's own count is used, in which a kernel moves each element once.
"""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V

from firesteel import pipeline
from firesteel.targets.triton.device import H100
from tests.targets.triton import fake_models
from tests.targets.triton.test_end_to_end import DecoderLayer, megabytes_moved

_H100 = {
    "major": 9,
    "multi_processor_count": 132,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "warp_size": 32,
}
_CALLS = (scheduler.ExternKernelSchedulerNode, scheduler.NopKernelSchedulerNode)


def layer_and_inputs():
    with torch.device("meta"):
        x = torch.empty(4, 2048, 4096, dtype=torch.bfloat16, requires_grad=True)
        cos, sin = (torch.empty(2048, 128, dtype=torch.bfloat16) for _ in range(2))
        return DecoderLayer().bfloat16(), x, cos, sin


def firesteels():
    plans, schedule = [], pipeline.schedule
    with patch.object(pipeline, "schedule", lambda *x: plans.append(schedule(*x)) or plans[-1]):
        fake_models.programs_for(H100, *layer_and_inputs())
    return [*map(megabytes_moved, plans)]


def inductors():
    def partition(*args, targets, **keywords):
        return min_cut_rematerialization_partition(*args, **keywords)

    tables = SimpleNamespace(decompositions=select_decomp_table)
    with patch.multiple(fake_models, partition=partition, pipeline=tables):
        graphs = fake_models.graphs_for(*layer_and_inputs())
    own = DeviceProperties("cuda", 0, cc=90, max_threads_per_block=1024, **_H100)
    sizes = {"L2_cache_size": 50 << 20, "total_memory": 80 << 30}
    torchs = SimpleNamespace(**_H100, **sizes, minor=0, name="H100", gcnArchName="")
    with ExitStack() as stack:
        for owner, name, result in (
            (DeviceProperties, "create", own),
            (scheduler, "has_triton", True),
            (torch.cuda, "get_device_capability", (9, 0)),
            (torch.cuda, "get_device_properties", torchs),
            (torch.cuda, "current_device", 0),
        ):
            stack.enter_context(patch.object(owner, name, return_value=result))
        return [_scheduled_megabytes(graph, bool(at)) for at, graph in enumerate(graphs)]


@torch.no_grad()
def _scheduled_megabytes(gm, is_backward):
    inputs = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]
    mode = inputs[0].fake_mode
    view_to_reshape(gm)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        graph = GraphLowering(gm, inputs, shape_env=mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
            kernels = [node for node in graph.scheduler.nodes if not isinstance(node, _CALLS)]
            return sum(node.get_read_write_buffers_sizes() for node in kernels) / 2**20


if __name__ == "__main__":
    for title, count in (("Inductor", inductors), ("firesteel", firesteels)):
        torch.compiler.reset()
        forward, backward = count()
        print(f"{title}: {forward:.0f} + {backward:.0f} = {forward + backward:.0f} MiB")

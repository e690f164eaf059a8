"""Update the metadata of a 10,000-node graph after one edit, beside a full propagation.

python benches/fake_update.py
"""

import time

import torch
from rich.console import Console
from rich.table import Table
from torch import fx, nn
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from firesteel.graph.fake_update import FakeUpdater

aten = torch.ops.aten


def build(size: int) -> fx.GraphModule:
    graph = fx.Graph()
    x, weight = graph.placeholder("x"), graph.placeholder("weight")
    for _ in range(size // 4):
        product = graph.call_function(
            aten.mm.default, (x, graph.call_function(aten.t.default, (weight,)))
        )
        activation = graph.call_function(aten.relu.default, (product,))
        x = graph.call_function(aten.add.Tensor, (x, activation))
    graph.output([x])
    return fx.GraphModule(nn.Module(), graph)


def seconds(call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def main() -> None:
    gm, inputs = build(10_000), (torch.ones(8, 16), torch.ones(16, 16))
    full = min(seconds(lambda: FakeTensorProp(gm).propagate(*inputs)) for _ in range(2))
    times = {"full propagation": full, "starting to track": seconds(lambda: FakeUpdater(gm))}

    updater = FakeUpdater(gm)
    times["update, no edit"] = seconds(updater.update)
    edits = []
    for node in gm.graph.find_nodes(op="call_function", target=aten.relu.default)[::500]:
        node.target = aten.sin.default
        edits.append(seconds(updater.update))
    times["update, one edit (median of 5)"] = sorted(edits)[2]

    table = Table("step", "ms", "full / step")
    for step, elapsed in times.items():
        table.add_row(step, f"{elapsed * 1e3:.1f}", f"{full / elapsed:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()

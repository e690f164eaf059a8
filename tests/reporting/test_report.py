import re
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import firesteel
from firesteel.reporting.findings import BlockFinding, Cost, ModuleCost, Moment
from firesteel.reporting.report import Report
from tests.reporting.models import Layer, Stack, line_of


class Page(HTMLParser):
    def __init__(self, report, folder):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        report.save(folder / "report.html")
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def trained():
    """Five layers, of which one has another activation."""
    model, x = Stack(5), torch.randn(4, 8, requires_grad=True)
    model.layers[2].act = nn.Sigmoid()
    return model, x, firesteel.explain(model, x)


def test_flops_agree_with_torchs_counter(trained):
    model, x, report = trained
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    assert report.flops == counter.get_total_flops() > 0


def test_each_use_of_a_block_is_charged_to_its_own_module(trained):
    report = trained[2]
    product = 2 * 4 * 8 * 16
    for depth in range(5):
        up, act = (report.modules[f"layers.{depth}.{name}"] for name in ("up", "act"))
        assert (up.forward.flops, up.backward.flops) == (product, 2 * product)
        assert up.forward.bytes == 4 * (4 * 8 + 8 * 16 + 4 * 16)
        assert (act.forward.flops, act.forward.bytes) == (0, 2 * 4 * 4 * 16)
        assert min(up.forward.seconds, up.backward.seconds, act.backward.seconds) > 0
        assert report.modules[f"layers.{depth}"].forward.flops == 2 * product


def test_the_odd_layer_is_named_with_what_differs(trained):
    report = trained[2]
    usual, odd = report.blocks
    assert usual.modules == [f"layers.{depth}" for depth in (0, 1, 3, 4)]
    assert (odd.modules, odd.like) == (["layers.2"], usual.number)
    assert re.search("tanh.*sigmoid", odd.difference)
    assert "layers.{0-1,3-4}" in str(report)
    assert {"dynamo", "aot_autograd", "lowering", "codegen"} <= set(report.compile_seconds)


def test_a_kernel_has_its_ops_lines_and_code(trained, tmp_path):
    report = trained[2]
    (kernel,) = [k for k in report.kernels if k.ops == ["aten.tanh_backward.default"]]
    ((file, number, source),) = kernel.lines
    assert (number, source) == (line_of(Layer.forward, "self.act"), "hidden = self.act(hidden)")
    assert file.endswith("models.py")
    assert (kernel.is_backward, kernel.launches) == (True, 4)
    assert "define " in kernel.code
    assert kernel.code in Page(report, tmp_path).text


def test_memory_grows_through_forward_and_is_freed_in_backward():
    def chain(x):
        for _ in range(4):
            x = (x @ x).tanh()
        return x

    report = firesteel.explain(chain, torch.randn(16, 16, requires_grad=True))
    forward, backward = (
        [m.bytes / (16 * 16 * 4) for m in report.memory if m.is_backward == is_backward]
        for is_backward in (False, True)
    )
    # Each activation overwrites its product, and is saved.
    assert forward == [1, 1, 2, 2, 3, 3, 4, 4]
    assert backward[-1] < max(backward) == report.peak.bytes / (16 * 16 * 4)


class Broken(Layer):
    def forward(self, x):
        hidden = self.up(x)
        torch._dynamo.graph_break()
        return self.down(hidden.topk(16).values)


def test_graph_breaks_and_fallbacks_are_listed_and_layers_stay_apart():
    with torch.no_grad():
        report = firesteel.explain(Stack(2, Broken), torch.randn(4, 8))
    line = f"test_report.py:{line_of(Broken.forward, 'graph_break')}"
    assert any("graph_break" in b.reason and line in b.line for b in report.graph_breaks)
    (fallback,) = report.fallback_ops
    assert (fallback.name.split(".")[1], fallback.launches) == ("topk", 2)
    for path in ("layers.0.up", "layers.0.down", "layers.1.up", "layers.1.down"):
        assert report.modules[path].forward.flops == 2 * 4 * 8 * 16


def test_a_break_in_a_loop_is_listed_though_no_graph_comes_of_it():
    def f(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    assert any("print" in b.reason for b in firesteel.explain(f, torch.ones(3)).graph_breaks)


class Recomputed(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_ops_inside_a_subgraph_belong_to_their_own_layer():
    report = firesteel.explain(Stack(3, Recomputed), torch.randn(4, 8, requires_grad=True))
    assert [len(block.modules) for block in report.blocks] == [3]
    for depth in range(3):
        up = report.modules[f"layers.{depth}.up"]
        assert up.backward.flops == 3 * up.forward.flops > 0


def test_only_the_branch_that_ran_counts():
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x @ x @ x, (x,))

    assert firesteel.explain(f, x=torch.ones(4, 4)).flops == 2 * 4**3


def test_a_collective_has_its_bytes_and_module(tmp_path):
    class Summed(nn.Module):
        def forward(self, x):
            ops = torch.ops._c10d_functional
            return ops.wait_tensor(ops.all_reduce(x * 2, "sum", self.group))

    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = nn.Sequential(nn.ReLU(), Summed())
        model[1].group = dist.group.WORLD.group_name
        report = firesteel.explain(model, torch.ones(3, 5))
    finally:
        dist.destroy_process_group()
    ((op, size, module, *_),) = report.collectives
    assert ("all_reduce" in op, size, module) == (True, 60, "1")
    assert op in str(report)
    assert op in Page(report, tmp_path).text


def test_names_and_source_stay_text(tmp_path):
    name = "<iframe>"

    class Marked(nn.Module):
        def forward(self, x):
            return x.sin()  # </code><script>[bold]

    report = firesteel.explain(nn.Sequential(OrderedDict({name: Marked()})), torch.ones(3))
    report.name = "</title><iframe>\x1b[2J[/red]"
    page = Page(report, tmp_path)
    assert name in page.text
    assert "</code><script>[bold]" in page.text
    assert not page.tags & {"img", "script", "iframe", "link"}
    assert not page.attributes & {"src", "href"}
    assert name in str(report)
    assert "\\x1b[2J[/red]" in str(report)


def test_a_hundred_layers_take_as_many_lines_as_ten():
    def lines(depth):
        layers = [f"layers.{at}" for at in range(depth)]
        paths = ["", "layers", *(layer + end for layer in layers for end in ("", ".up", ".down"))]
        report = Report("deep", 1, {"dynamo": 1.0}, [BlockFinding(0, 5, layers, None, None)], [])
        report.modules = {path: ModuleCost(Cost(1, 1, 1)) for path in paths}
        report.memory = [Moment(at + 1, "", False) for at in range(50 * depth)]
        return str(report).splitlines()

    assert len(lines(100)) == len(lines(10))
    assert any(re.match(r"layers\.\*\.up +100 ", line) for line in lines(100))


def test_a_call_with_nothing_to_compile_and_a_bad_argument(tmp_path):
    report = firesteel.explain(lambda: 3)
    assert (report.flops, report.graphs) == (0, 0)
    assert "Kernels: none" in str(report)
    assert "Kernels" in Page(report, tmp_path).text
    with pytest.raises(TypeError, match="a module or a function, not Tensor"):
        firesteel.explain(torch.ones(1))

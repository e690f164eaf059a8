import copy
import inspect
import itertools
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import graph_capture
from torch._functorch._aot_autograd.utils import copy_fwd_metadata_to_bw_nodes, make_boxed_func

from firesteel._core.graph import seq_nr_owners
from firesteel.graph.provenance import Origin, attribute_backward, module_path, origin_of

METAS = st.fixed_dictionaries(
    {"partitioner_tag": st.sampled_from(["is_forward", "is_backward", "is_backward", None])},
    optional={
        "seq_nr": st.integers(-1, 2),
        "is_gradient_acc": st.booleans(),
        "nn_module_stack": st.integers(),
        "source_fn_stack": st.integers(),
    },
)


def graph_of(metas):
    graph = fx.Graph()
    for meta in metas:
        graph.call_function(int).meta = copy.deepcopy(meta)
    return fx.GraphModule(nn.Module(), graph)


def nested(graphs):
    modules = [graph_of(metas) for metas in graphs]
    for outer, inner in itertools.pairwise(modules):
        outer.subgraph = inner
    return modules[0], [node.meta for module in modules for node in module.graph.nodes]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.lists(METAS, min_size=3, max_size=10), min_size=1, max_size=3))
def test_matches_as_torch_does(graphs):
    (ours, actual), (theirs, expected) = nested(graphs), nested(graphs)
    attribute_backward(ours)
    copy_fwd_metadata_to_bw_nodes(theirs)
    for meta in actual:
        meta.pop("fwd_stack_trace", None)
    assert actual == expected


def test_the_table_form():
    owners = seq_nr_owners([5, 5, None, 5, 6, 9, None, 9], bytes([0, 0, 0, 1, 1, 1, 1, 0]))
    assert owners == [None, None, None, 0, None, 7, None, None]
    with pytest.raises(ValueError, match="differ in length"):
        seq_nr_owners([1], b"")


def test_annotations_are_merged_and_not_shared():
    backward = {"seq_nr": 1, "partitioner_tag": "is_backward"}
    forward = {"seq_nr": 1, "custom": {"stage": [0], "both": "forward"}}
    joint, metas = nested([[forward, backward | {"custom": {"own": 1, "both": 2}}, backward]])
    attribute_backward(joint)
    metas[2]["custom"]["stage"].append(1)
    assert metas[0] == forward
    assert metas[1]["custom"] == {"stage": [0], "both": "forward", "own": 1}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Tanh())

    def forward(self, x):
        gated = self.gate(x)
        return gated + x.sin()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def test_a_backward_op_names_its_forward_module_and_line(monkeypatch):
    origins = {}

    def record(gm, _):
        for node in gm.graph.nodes:
            origins.setdefault(str(node.target), []).append(origin_of(node))
        return make_boxed_func(gm)

    monkeypatch.setattr(graph_capture, "copy_fwd_metadata_to_bw_nodes", attribute_backward)
    model = torch.compile(Model(), backend=aot_autograd(fw_compiler=record), fullgraph=True)
    model(torch.ones(2, requires_grad=True)).sum().backward()

    line = inspect.getsourcelines(Layer.forward)[1] + 1
    where = __file__, line, "forward", "gated = self.gate(x)"
    assert origins["aten.tanh.default"] == [Origin(f"layers.{i}.gate.0", *where) for i in (0, 1)]
    assert origins["aten.tanh_backward.default"] == [
        Origin(f"layers.{i}.gate.0", *where, backward=True) for i in (1, 0)
    ]
    assert [(o.module, o.line) for o in origins["aten.cos.default"]] == [
        ("layers.1", line + 1),
        ("layers.0", line + 1),
    ]
    gradient_sums = [origin for origin in origins["aten.add.Tensor"] if origin.backward]
    assert [origin.module for origin in gradient_sums] == ["", ""]


USER = '  File "/a "b"/net.py", line 4, in step\n    y = f(x)\n        ^^^^\n'
TORCH = f'  File "{nn.__file__}", line 9, in forward\n    return g(x)\n'


@pytest.mark.parametrize(
    ("trace", "text"),
    [
        (None, "an unknown line"),
        ("no frames here", "an unknown line"),
        (USER + TORCH, '/a "b"/net.py:4, in step: y = f(x)'),
        (USER.strip(), '/a "b"/net.py:4, in step: y = f(x)'),
        (TORCH, f"{nn.__file__}:9, in forward: return g(x)"),
        (USER + '  File "<stdin>", line 1, in <lambda>\n' + TORCH, "<stdin>:1, in <lambda>"),
        (
            '  File "a", line 1, in f\n    File "b", line 2, in g',
            'a:1, in f: File "b", line 2, in g',
        ),
    ],
)
def test_the_innermost_frame_of_the_user_is_chosen(trace, text):
    (node,) = graph_of([{"stack_trace": trace}]).graph.nodes
    origin = origin_of(node)
    assert str(origin) == text
    assert pickle.loads(pickle.dumps(origin)) == origin


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("L['self']", ""),
        ("L['self'].layers.0.mlp", "layers.0.mlp"),
        ("L['self']._modules['layers']._modules['0']", "layers.0"),
        ("getattr(getattr(L['self'].stage, '0').blocks, '1').conv", "stage.0.blocks.1.conv"),
        ("G['teacher'].heads[2]['a b']", "teacher.heads.2.a b"),
        ("encoder.L.0", "encoder.L.0"),
        ("getattr(L['self'].conv 1 (3x3).é\\n, 'a')", "conv 1 (3x3).é\n.a"),
        ("""L['self']._modules["it's"]._modules['\\'"[0]']""", """it's.'"[0]"""),
    ],
)
def test_module_paths_read_as_in_named_modules(source, path):
    assert module_path(source) == path

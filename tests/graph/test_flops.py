import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from firesteel.graph.flops import graph_flops, node_flops

aten = torch.ops.aten
hop = torch.ops.higher_order


def with_gradients(f):
    def step(*args):
        args = [arg.detach().requires_grad_() for arg in args]
        return torch.autograd.grad(f(*args).sum(), args)

    return step


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (F.linear, [(2, 3, 4), (5, 4), (5,)]),
        (torch.baddbmm, [(1, 1, 5), (2, 3, 4), (2, 4, 5)]),
        (lambda x, w: F.conv2d(x, w, stride=2, groups=2), [(2, 4, 7, 7), (6, 2, 3, 3)]),
        (lambda x, w: F.conv_transpose1d(x, w, stride=2, groups=2), [(2, 4, 7), (4, 3, 3)]),
    ],
)
def test_forward_and_backward_agree_with_the_flop_counter(f, shapes):
    args = [torch.ones(shape) for shape in shapes]
    for run in f, with_gradients(f):
        with FlopCounterMode(display=False) as counter:
            run(*args)
        assert (
            graph_flops(make_fx(run, tracing_mode="fake")(*args)) == counter.get_total_flops() > 0
        )


def test_attention_counts_on_every_torch():
    def attend(*args):
        return F.scaled_dot_product_attention(*args, enable_gqa=True)

    q, kv = torch.ones(1, 2, 8, 16), torch.ones(1, 1, 4, 16)
    for args, forward in ((q, q.clone(), q.clone()), 8192), ((q, kv, kv.clone()), 4096):
        gm = make_fx(with_gradients(attend), tracing_mode="fake")(*args)
        counts = [node_flops(node) for node in gm.graph.nodes if "attention" in node.name]
        assert [count for count in counts if count] == [forward, forward * 5 // 2]


def call(target, *args, subgraph=None, result=None):
    """A graph of one call. Tensors become placeholders, and `...` stands for the subgraph."""
    root, graph = nn.Module(), fx.Graph()
    root.body = subgraph

    def as_node(arg):
        if isinstance(arg, torch.Tensor):
            node = graph.placeholder(f"x{len(graph.nodes)}")
            node.meta["val"] = arg
            return node
        return graph.get_attr("body") if arg is ... else arg

    node = graph.call_function(target, fx.node.map_aggregate(args, as_node))
    node.meta["val"] = result
    return fx.GraphModule(root, graph), node


def test_flex_attention_counts_as_dense_attention():
    import torch.nn.attention.flex_attention

    q = torch.empty(1, 2, 8, 16, device="meta")
    assert node_flops(call(hop.flex_attention, q, q, q)[1]) == 8192
    assert node_flops(call(hop.flex_attention_backward, q, q, q, q, q, q)[1]) == 20480


def test_nothing_real_is_computed_and_composite_ops_count():
    x = torch.empty(10**6, 10**6, device="meta")
    assert node_flops(call(aten.linear.default, x, x)[1]) == 2 * 10**18
    assert node_flops(call(aten.reshape.default, x, [-1])[1]) is None


def test_what_cannot_be_counted_is_none():
    gm = make_fx(lambda x: (x @ x).sin(), tracing_mode="fake")(torch.ones(2, 2))
    x, mm, *_ = gm.graph.nodes
    assert [node_flops(node) for node in gm.graph.nodes] == [None, 16, None, None]
    del x.meta["val"]
    assert node_flops(mm) is None and graph_flops(gm) is None


def test_symbolic_sizes_give_a_formula_and_no_guard():
    def f(x, w):
        return x @ w, x[x.sum(1) > 0] @ w

    gm = make_fx(f, tracing_mode="symbolic")(torch.ones(3, 4), torch.ones(4, 5))
    x, w = (node.meta["val"] for node in gm.graph.find_nodes(op="placeholder"))
    guards = list(x.fake_mode.shape_env.guards)
    for mm in gm.graph.find_nodes(op="call_function", target=aten.mm.default):
        expected = 2 * mm.meta["val"].shape[0] * w.shape[0] * w.shape[1]
        assert node_flops(mm).node.expr == expected.node.expr
    assert x.fake_mode.shape_env.guards == guards


def test_subgraphs_count_as_often_as_they_run():
    x = torch.ones(2, 2)
    body = make_fx(lambda x: (x @ x,), tracing_mode="fake")(x)
    cases = [
        (hop.invoke_subgraph, (..., "body", x), 16),
        (hop.cond, (torch.tensor(True), ..., ..., (x,)), 16),
        (hop.map_impl, (..., [torch.ones(5, 2, 2)], []), 80),
        (hop.while_loop, (..., ..., (x,), ()), None),
    ]
    for target, args, expected in cases:
        gm, node = call(target, *args, subgraph=body)
        assert node_flops(node) == graph_flops(gm) == expected

import copy
import operator
import random

import pytest
import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from firesteel._core.graph import EditTracker
from firesteel.errors import CompileError
from firesteel.graph.fake_update import FakeUpdater
from firesteel.graph.metadata import aliases_of, same_layout, same_metadata, shares_storage
from firesteel.pytree import tree_leaves

aten = torch.ops.aten
hop = torch.ops.higher_order


def trace(f, *args, mode="fake"):
    return make_fx(f, tracing_mode=mode)(*args)


def find(gm, target):
    return gm.graph.find_nodes(op="call_function", target=target)[0]


def results(gm):
    return [node.meta["val"] for node in tree_leaves(gm.graph.output_node().args)]


def insert_after(node, target, *args, **kwargs):
    """Put `target(node, ...)` between a node and its users."""
    with node.graph.inserting_after(node):
        new = node.graph.call_function(target, (node, *args), kwargs)
    node.replace_all_uses_with(new, lambda user: user is not new)
    return new


def describe(values):
    """Each tensor's layout, and the first tensor that lies in its storage."""
    tensors, first = tree_leaves(values), {}
    return [
        (t.dtype, t.shape, t.stride(), t.storage_offset(), first.setdefault(t.untyped_storage(), i))
        for i, t in enumerate(tensors)
    ]


@pytest.fixture
def runs(monkeypatch):
    """The names of the nodes whose op was run."""
    names, call = [], FakeUpdater._call

    def counted(self, node, *args):
        names.append(node.name)
        return call(self, node, *args)

    monkeypatch.setattr(FakeUpdater, "_call", counted)
    return names


# Each keeps the shape (4, 4), so any edit gives a valid graph.
STEPS = [
    lambda g, x, y, r: g.call_function(aten.t.default, (x,)),
    lambda g, x, y, r: g.call_function(aten.alias.default, (x,)),
    lambda g, x, y, r: g.call_function(aten.clone.default, (x,)),
    lambda g, x, y, r: g.call_function(aten.contiguous.default, (x,)),
    lambda g, x, y, r: g.call_function(aten.add.Tensor, (x, y)),
    lambda g, x, y, r: g.call_function(aten.mul.Tensor, (x, r.choice([1, 1.0]))),
    lambda g, x, y, r: g.call_function(
        aten._to_copy.default, (x,), {"dtype": r.choice([torch.int64, torch.float64])}
    ),
    lambda g, x, y, r: g.call_method(
        "view", (g.call_function(aten.reshape.default, (x, [-1])), 4, 4)
    ),
    lambda g, x, y, r: g.call_function(
        operator.getitem, (g.call_function(aten.sort.default, (x,)), 1)
    ),
    lambda g, x, y, r: g.call_function(
        operator.getitem,
        (
            g.call_function(aten.split.Tensor, (g.call_function(aten.cat.default, ([x, y],)), 4)),
            r.randrange(2),
        ),
    ),
]


def is_square(node):
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.shape == (4, 4)


def random_edit(graph, rng):
    squares = [node for node in graph.nodes if is_square(node)]
    place = rng.randrange(2, len(squares))
    node, x, y = squares[place], rng.choice(squares[:place]), rng.choice(squares[:place])
    kind = rng.choice(["replace", "replace with meta", "rewrite", "rewire", "bypass"])
    if kind.startswith("replace"):
        with graph.inserting_before(node):
            new = rng.choice(STEPS)(graph, x, y, rng)
        node.replace_all_uses_with(new, propagate_meta=kind == "replace with meta")
    elif kind == "rewrite":
        with graph.inserting_before(node):
            new = rng.choice(STEPS)(graph, x, y, rng)
        node.op, node.target, node.args, node.kwargs = new.op, new.target, new.args, new.kwargs
        graph.erase_node(new)
    elif kind == "rewire" and is_square(node.args[0]):
        node.update_arg(0, x)
    elif len(squares) > 6:
        node.replace_all_uses_with(x)
        graph.erase_node(node)


@pytest.mark.parametrize("seed", range(25))
def test_random_edits_agree_with_full_propagation_and_eager(seed):
    rng, graph = random.Random(seed), fx.Graph()
    nodes = [graph.placeholder("x"), graph.placeholder("y")]
    for _ in range(12):
        nodes.append(rng.choice(STEPS)(graph, rng.choice(nodes[-3:]), rng.choice(nodes), rng))
    graph.output(nodes[-2:])
    gm = fx.GraphModule(nn.Module(), graph)
    inputs = torch.ones(4, 4), torch.ones(4, 4, dtype=torch.int64).t()
    FakeTensorProp(gm).propagate(*inputs)

    updater = FakeUpdater(gm)
    for _ in range(4):
        for _ in range(rng.randint(1, 3)):
            random_edit(graph, rng)
        assert updater.update() == []
        *nodes, _ = graph.nodes
        actual = describe([node.meta["val"] for node in nodes])

        twin = fx.GraphModule(nn.Module(), copy.deepcopy(graph))
        FakeTensorProp(twin).propagate(*inputs)
        assert actual == describe([node.meta["val"] for node in list(twin.graph.nodes)[:-1]])

    eager = fx.Interpreter(gm, garbage_collect_values=False)
    eager.run(*inputs)
    for node in nodes:
        storages = {t.untyped_storage() for t in tree_leaves(eager.env[node])}
        assert aliases_of(node) == [
            other
            for other in nodes
            if other is not node
            and any(t.untyped_storage() in storages for t in tree_leaves(eager.env[other]))
        ]


def test_work_stops_where_metadata_stops_changing(runs):
    gm = trace(lambda x: x.sin().t().exp().float().cos().sum().neg(), torch.ones(2, 3).double())
    updater = FakeUpdater(gm)

    def rerun():
        runs.clear()
        assert updater.update() == []
        return runs

    assert rerun() == []
    find(gm, aten.exp.default).target = aten.log.default
    assert rerun() == ["exp"]
    find(gm, aten.sin.default).target = aten.tan.default
    assert rerun() == ["sin", "t"]  # the view moves to the new storage
    find(gm, aten.tan.default).target = aten.isnan.default
    assert rerun() == ["sin", "t", "exp", "_to_copy"]
    assert rerun() == []


@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        (1, 1.0, True),
        (1, True, True),
        (-1, -2, True),
        (0.0, -0.0, True),
        (2**64, 2**65, True),
        ([[1], 2], [[1, 2]], True),
        ([1], (1,), True),
        ({"a": 1}, {"b": 1}, True),
        (slice(1, 2), slice(1, None), True),
        (torch.int8, torch.uint8, True),
        (float("nan"), -float("nan"), False),
        ([1000, "ab", slice(0.5)], [int("1000"), "".join("ab"), slice(float("0.5"))], False),
    ],
)
def test_constants_count_by_type_and_value(before, after, differs):
    graph, tracker = fx.Graph(), EditTracker()
    nodes = [graph.call_function(print, (before,)), graph.call_function(print, (), {"k": before})]
    assert tracker.scan(graph.nodes) == [nodes, []]
    nodes[0].args, nodes[1].kwargs, nodes[0].name = (after,), {"k": after}, "renamed"
    assert tracker.scan(graph.nodes) == [nodes if differs else [], []]


def test_an_object_at_a_reused_address_is_an_edit():
    graph, tracker = fx.Graph(), EditTracker()
    node = graph.call_function(print, (complex(0, 0),))
    for i in range(1, 20):
        tracker.scan(graph.nodes)
        node.args = ()
        node.args = (complex(0, i),)
        assert tracker.scan(graph.nodes)[0] == [node]


def test_what_same_metadata_covers():
    with FakeTensorMode():
        base = torch.empty(4, 4)
        x = base[:2, :2]
        assert same_metadata([x, 1, None], (base[:2, :2], 1, None))
        elsewhere = torch.empty(4, 4)[:2, :2]
        assert same_layout(x, elsewhere) and not same_metadata(x, elsewhere)
        on_meta = torch.empty(4, 4, device="meta")[:2, :2]
        for other in x.view(torch.int32), x[:1], x.t(), base[1:3, :2], on_meta, [x], None:
            assert not same_layout(x, other) and not same_layout(other, x)
    assert not same_layout(torch.eye(2), torch.eye(2).to_sparse())
    assert not any(same_layout(*pair) for pair in [(1, True), (1, 1.0), (0.0, -0.0), (1, None)])


def test_sparse_tensors_share_no_storage():
    graph = fx.Graph()
    a, b = graph.placeholder("a"), graph.placeholder("b")
    a.meta["val"] = b.meta["val"] = torch.eye(2).to_sparse()
    assert not shares_storage(a, b)
    with pytest.raises(ValueError, match="c has no metadata"):
        shares_storage(a, graph.placeholder("c"))


def test_symbolic_sizes_are_equal_only_if_provably_so(runs):
    gm = trace(lambda x, y: (x.sin().cos(), y), torch.ones(3), torch.ones(4), mode="symbolic")
    x, y = gm.graph.find_nodes(op="placeholder")
    shape_env = x.meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    updater = FakeUpdater(gm)
    find(gm, aten.sin.default).target = aten.exp.default
    updater.update()
    assert runs == ["sin"]
    find(gm, aten.exp.default).update_arg(0, y)
    updater.update()
    assert runs == ["sin", "sin", "cos"]
    assert str(results(gm)[0].shape) == str(y.meta["val"].shape) != str(x.meta["val"].shape)
    assert shape_env.guards == guards


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.abs().nonzero().float().cos(),
        lambda x: torch.ones(x.abs().sum().item()).cos(),
    ],
)
def test_data_dependent_sizes_keep_their_symbols(f):
    gm = trace(f, torch.tensor([1, 0, 2]), mode="symbolic")
    (binder,) = (node for node in gm.graph.nodes if node.meta.get("unbacked_bindings"))
    bindings, (before,) = binder.meta["unbacked_bindings"], results(gm)
    updater = FakeUpdater(gm)
    for _ in range(2):
        insert_after(binder.args[0], aten.clone.default)
        updater.update()
        assert binder.meta["unbacked_bindings"] == bindings
        assert results(gm)[0] is before
        assert before.fake_mode.shape_env.pending_fresh_unbacked_symbols == []
    gm.recompile()
    for data in [0, 0, 0], [3, 1, 1]:
        torch.testing.assert_close(gm(torch.tensor(data)), f(torch.tensor(data)))


def test_different_data_gets_different_symbols():
    gm = trace(
        lambda x, y: (x.nonzero(), x.nonzero()), torch.ones(3), torch.ones(3), mode="symbolic"
    )
    x, y = gm.graph.find_nodes(op="placeholder")
    first, second = gm.graph.find_nodes(op="call_function", target=aten.nonzero.default)
    updater = FakeUpdater(gm)
    first.update_arg(0, y)
    with gm.graph.inserting_after(second):
        third = gm.graph.call_function(aten.nonzero.default, (x,))
    third.meta = dict(first.meta)
    updater.update()
    sizes = [node.meta["val"].shape[0].node.expr for node in (first, second, third)]
    assert sizes[0] not in sizes[1:]
    assert [[*node.meta["unbacked_bindings"]] for node in (first, second, third)] == [
        [size] for size in sizes
    ]


def test_a_node_waits_for_an_input_without_metadata():
    gm = trace(lambda x: x.sin().cos(), torch.ones(2))
    sin, cos = find(gm, aten.sin.default), find(gm, aten.cos.default)
    updater = FakeUpdater(gm)
    with gm.graph.inserting_before(sin):
        extra = gm.graph.placeholder("extra")
    x = sin.args[0]
    sin.update_arg(0, extra)
    for _ in range(2):
        assert updater.update() == [extra, sin, cos]
        assert "val" not in sin.meta and "val" not in cos.meta
    extra.meta["val"] = x.meta["val"].double()
    assert updater.update() == []
    assert cos.meta["val"].dtype == torch.float64


def test_a_replaced_constant_is_an_edit():
    weight = torch.ones(2)
    gm = make_fx(lambda x: x * weight, tracing_mode="fake", _allow_non_fake_inputs=True)(weight + 1)
    updater = FakeUpdater(gm)
    setattr(gm, gm.graph.find_nodes(op="get_attr")[0].target, torch.ones(3, 2))
    updater.update()
    assert results(gm)[0].shape == (3, 2)


def test_an_invalid_edit_names_the_op_and_can_be_undone():
    gm = trace(lambda x: x.view(6).cos(), torch.ones(2, 3))
    view, updater = find(gm, aten.view.default), FakeUpdater(gm)
    view.update_arg(1, [7])
    for _ in range(2):
        with pytest.raises(CompileError, match=r"aten\.view\.default"):
            updater.update()
    view.update_arg(1, [3, 2])
    updater.update()
    assert results(gm)[0].shape == (3, 2)


def with_subgraph(call, uses=1):
    """A graph that passes `sin(x)` to a subgraph `cos`, and negates the result."""
    root, graph = nn.Module(), fx.Graph()
    root.body = trace(lambda x: (x.cos(),), torch.ones(2) if call is mapped else torch.ones(3, 2))
    flag, x = graph.placeholder("flag"), graph.placeholder("x")
    outputs = []
    for _ in range(uses):
        result = call(
            graph, graph.get_attr("body"), flag, graph.call_function(aten.sin.default, (x,))
        )
        item = graph.call_function(operator.getitem, (result, 0))
        outputs.append(graph.call_function(aten.neg.default, (item,)))
    graph.output(outputs)
    gm = fx.GraphModule(root, graph)
    mode = next(iter(gm.body.graph.nodes)).meta["val"].fake_mode
    FakeTensorProp(gm, mode).propagate(torch.tensor(True), torch.ones(3, 2))
    return gm


def invoked(graph, body, flag, x):
    return graph.call_function(hop.invoke_subgraph, (body, "body", x))


def branched(graph, body, flag, x):
    return graph.call_function(hop.cond, (flag, body, body, (x,)))


def mapped(graph, body, flag, x):
    return graph.call_function(hop.map_impl, (body, [x], []))


@pytest.mark.parametrize("call", [invoked, branched, mapped])
def test_an_edit_in_a_subgraph_reaches_every_caller(call):
    gm = with_subgraph(call, uses=2)
    updater = FakeUpdater(gm)
    for dtype in torch.float64, torch.float16:
        insert_after(gm.body.graph.output_node().args[0][0], aten._to_copy.default, dtype=dtype)
        assert updater.update() == []
        assert [value.dtype for value in results(gm)] == [dtype, dtype]


@pytest.mark.parametrize("call", [invoked, branched, mapped])
def test_an_edit_in_the_caller_reaches_the_subgraph(call):
    gm = with_subgraph(call)
    updater = FakeUpdater(gm)
    insert_after(find(gm, aten.sin.default), aten._to_copy.default, dtype=torch.float64)
    assert updater.update() == []
    assert results(gm)[0].dtype == results(gm.body)[0].dtype == torch.float64


def test_callers_of_one_subgraph_change_together_or_not_at_all():
    gm = with_subgraph(invoked, uses=2)
    updater = FakeUpdater(gm)
    first, second = gm.graph.find_nodes(op="call_function", target=aten.sin.default)
    insert_after(first, aten._to_copy.default, dtype=torch.float64)
    with pytest.raises(CompileError, match="copy of the subgraph"):
        updater.update()
    insert_after(second, aten._to_copy.default, dtype=torch.float64)
    assert updater.update() == []
    assert [value.dtype for value in results(gm)] == [torch.float64] * 2

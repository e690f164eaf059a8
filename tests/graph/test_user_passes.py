import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import firesteel
from firesteel.errors import CompileError
from firesteel.graph.user_passes import run_user_passes

aten = torch.ops.aten


def swap(old, new):
    def swap_ops(gm, analysis):
        for node in gm.graph.find_nodes(op="call_function", target=old):
            node.target = new

    return swap_ops


def run_afresh(f, *args):
    """As a new process would: only the disk cache is left."""
    torch.compiler.reset()
    firesteel.reset()
    return torch.compile(f, backend="firesteel", fullgraph=True)(*args)


def test_a_pass_is_part_of_the_cache_key_and_can_be_removed():
    def f(x):
        return x.sin() + 1

    x = torch.arange(4.0)
    for op, hits in (aten.cos.default, 0), (aten.exp.default, 0), (aten.cos.default, 1):
        with firesteel.register_pass(swap(aten.sin.default, op)):
            torch.testing.assert_close(run_afresh(f, x), op(x) + 1)
        assert firesteel.stats().cache_hits == hits
    torch.testing.assert_close(run_afresh(f, x), f(x))


def test_a_pass_that_cannot_be_hashed_runs_and_is_not_cached():
    lock, x = threading.Lock(), torch.arange(4.0)

    def locked(gm, analysis):
        with lock:
            swap(aten.sin.default, aten.cos.default)(gm, analysis)

    with firesteel.register_pass(locked):
        for _ in range(2):
            torch.testing.assert_close(run_afresh(lambda x: x.sin(), x), x.cos())
            assert firesteel.stats().cache_hits == 0


def test_a_pass_sees_forward_and_backward_with_their_analyses():
    seen = {}

    def look(gm, analysis):
        (product,) = (node for node in gm.graph.nodes if analysis.flops(node))
        seen[analysis.role] = analysis.flops(), analysis.origin(product)

    model = nn.ModuleDict({"head": nn.Linear(3, 5, bias=False)})
    with firesteel.register_pass(look):
        run_afresh(lambda x: model.head(x), torch.ones(2, 3)).sum().backward()
    for role, (flops, origin) in seen.items():
        assert flops == 60
        assert (origin.module, origin.file) == ("model.head", __file__)
        assert origin.backward == (role == "backward")
    assert list(seen) == ["forward", "backward"]


def traced(f, mode="fake"):
    return make_fx(f, tracing_mode=mode)(torch.ones(2, 3, 4))


def test_the_next_pass_sees_right_metadata():
    gm, answers = traced(lambda x: x.sin().permute(1, 0, 2).cos()), []
    x, first, view, *_ = gm.graph.nodes

    def ask(gm, analysis):
        same = analysis.same_metadata(x, first), analysis.shares_storage(x, view)
        answers.append((*same, analysis.aliases(view)))

    run_user_passes(gm, [ask, swap(aten.sin.default, aten.alias.default), ask], "inference")
    assert answers == [(False, False, [first]), (True, True, [x, first])]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_outputs_keep_their_strides(mode):
    def f(x):
        return x.permute(2, 0, 1).clone(), 1

    def make_contiguous(gm, analysis):
        (clone,) = gm.graph.find_nodes(op="call_function", target=aten.clone.default)
        clone.kwargs = {"memory_format": torch.contiguous_format}

    gm, x = traced(f, mode), torch.randn(2, 3, 4)
    run_user_passes(gm, [make_contiguous], "inference")
    torch.testing.assert_close(gm(x), f(x), check_stride=True)


def node(gm, position):
    return list(gm.graph.nodes)[position]


@pytest.mark.parametrize(
    ("bad_pass", "message"),
    [
        (lambda gm, _: 1 / 0, "ZeroDivisionError"),
        (swap(aten.sin.default, aten.isnan.default), r"float32\[2, 3, 4\] on cpu, and is now bool"),
        (swap(aten.sin.default, aten.mm.default), r"aten\.mm\.default"),
        (swap(aten.select.int, aten.select_copy.int), "output 1 was a view"),
        (lambda gm, _: node(gm, -1).update_arg(0, ()), "had 2 outputs, and now has 0"),
        (lambda gm, _: node(gm, 1).update_arg(0, node(gm, 2)), "before it has been defined"),
        (lambda gm, _: node(gm, 0).meta.clear(), "without metadata"),
        (lambda gm, _: gm.graph.placeholder("extra"), "changed the graph's inputs"),
        (lambda gm, _: traced(torch.cos), "made a new graph"),
    ],
)
def test_a_faulty_pass_is_named(bad_pass, message):
    gm = traced(lambda x: (x.sin(), x[..., 0]))
    with pytest.raises(CompileError, match=message) as caught:
        run_user_passes(gm, [bad_pass], "inference")
    assert f"{__file__}:{bad_pass.__code__.co_firstlineno}" in str(caught.value)


def test_only_a_function_can_be_registered():
    with pytest.raises(TypeError, match="takes a function"):
        firesteel.register_pass("cse")


def bypass(op):
    def bypass_op(gm, analysis):
        for node in gm.graph.find_nodes(op="call_function", target=op):
            node.replace_all_uses_with(node.args[0])
            gm.graph.erase_node(node)

    return bypass_op


def test_outputs_that_a_pass_makes_aliases_are_copied():
    def f(x):
        y = x + 1
        return x.clone(), y, y.clone()

    x = torch.arange(4.0)
    with firesteel.register_pass(bypass(aten.clone.default)):
        results = run_afresh(f, x)
    torch.testing.assert_close(results, f(x))
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 4


@pytest.mark.parametrize(
    ("user_pass", "message"),
    [
        (bypass(aten.copy_.default), "are written to"),
        (swap(aten.slice.Tensor, aten.slice_copy.Tensor), "no longer shares"),
    ],
)
def test_a_pass_may_not_drop_a_write_or_a_view(user_pass, message):
    def f(x):
        y = x.add_(1) * 2
        return y, y[1:]

    with firesteel.register_pass(user_pass), pytest.raises(Exception, match=message):
        run_afresh(f, torch.arange(4.0))

"""What `start_block` hands to the pipeline, and what it says of the result."""

import dataclasses

import pytest
import torch
from torch._functorch._aot_autograd import descriptors

from firesteel import aot, cache, pipeline, runtime
from firesteel.context.options import Options
from firesteel.context.session import Session
from firesteel.runtime.actions import Invoke
from firesteel.runtime.building import built
from firesteel.runtime.expressions import Variable
from firesteel.runtime.program import Loadable, OperatorName
from tests.aot.scenario import gradients, inputs, stack

aten = torch.ops.aten


def compile_block(gm, example_inputs, key, session):
    with aot.Backlog() as backlog:
        return aot.start_block(gm, example_inputs, key, Options(), session, backlog)()


def compile_as_one_block(function, *args, key=None, then=None, **keywords):
    """Returns the result of a call and the block. `then` runs while Dynamo is still compiling."""
    blocks = []

    def backend(gm, example_inputs):
        blocks.append(compile_block(gm, example_inputs, key, Session()))
        if then:
            then(blocks[-1], example_inputs)
        return blocks[-1].call

    result = torch.compile(function, backend=backend, fullgraph=True, **keywords)(*args)
    return result, blocks[-1]


@pytest.fixture
def intercept(monkeypatch):
    """Put `around(graph, job, compile_graph)` in the place of the pipeline."""
    original = pipeline.compile_graph
    return lambda around: monkeypatch.setattr(
        pipeline, "compile_graph", lambda graph, job: around(graph, job, original)
    )


def test_graphs_arrive_with_their_role_descriptors_and_origins(intercept):
    seen = {}

    def around(graph, job, compile_graph):
        nodes = graph.graph.nodes
        seen[job.role] = (
            [type(n.meta.get("desc")) for n in nodes if n.op == "placeholder"],
            {n.target: n.meta for n in nodes if n.op == "call_function"},
        )
        return compile_graph(graph, job)

    intercept(around)
    compile_as_one_block(lambda x: x.sin(), torch.ones(2, requires_grad=True))
    assert list(seen) == ["forward", "backward"]
    assert seen["forward"][0] == [descriptors.PlainAOTInput]
    assert seen["backward"][0][-1] is descriptors.TangentAOTInput
    sine, cosine = seen["forward"][1][aten.sin.default], seen["backward"][1][aten.cos.default]
    assert sine["seq_nr"] == cosine["seq_nr"] and "x.sin()" in cosine["stack_trace"]


def calling(function, like=None):
    """A program that hands the list of its inputs to a function. By default it has one of each."""
    inputs = like.inputs if like else ("x",)
    results = tuple(f"result{at}" for at in range(len(like.outputs) if like else 1))
    call = Invoke(Variable("f"), ([*map(Variable, inputs)],), {}, results)
    return runtime.Program(inputs, (call,), tuple(map(Variable, results)), {"f": function})


@dataclasses.dataclass
class Spoiling(Loadable):
    """A program that makes the worst use of what is donated to it."""

    program: runtime.Program
    donated: frozenset

    def load(self):
        def run(args):
            donated = [args[position] for position in self.donated]
            results = runtime.load(self.program)(args)
            results = [x if x is None else x.clone() for x in results]
            for tensor in donated:
                tensor.fill_(torch.nan)
            return results

        return run


def test_donated_tensors_may_be_overwritten_even_when_the_graph_is_retained(intercept):
    donations = {}

    def around(graph, job, compile_graph):
        donations[job.role] = job.donated
        inner = Spoiling(built(compile_graph(graph, job)), job.donated)
        return calling(inner, inner.program)

    def observe(run):
        x, weights = inputs()
        out = run(lambda *args: stack()(*args).tanh(), x, weights)
        out.sum().backward(retain_graph=True)
        out.sum().backward()
        return out, x, weights, gradients(x, weights)

    intercept(around)
    compiled = observe(lambda *args: compile_as_one_block(*args)[0])
    torch.testing.assert_close(compiled, observe(lambda function, *args: function(*args)))
    assert donations["backward"] and not donations["forward"]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_output_has_eagers_strides_whatever_a_decomposition_does(monkeypatch, grad, dynamic):
    def contiguous_negation(x):
        return (x * -1).contiguous()

    monkeypatch.setattr(pipeline, "decompositions", lambda: {aten.neg.default: contiguous_negation})
    x = torch.randn(2, 1, 3, 4).permute(3, 1, 0, 2).requires_grad_(grad)
    out, _ = compile_as_one_block(lambda x: -x, x, dynamic=dynamic)
    torch.testing.assert_close(out, -x)
    assert out.squeeze().stride() == (-x).squeeze().stride()
    # Autograd would refuse this if the result had become a view.
    out.mul_(2)


def test_a_plain_inference_block_can_be_called_without_its_wrappers():
    x = torch.arange(3.0)
    for _ in ("compiled", "loaded"):
        torch.compiler.reset()
        _, block = compile_as_one_block(lambda x: x + 1, x, key=b"key")
        box = [x]
        assert torch.equal(block.direct(box)[0], x + 1) and box == []


@pytest.mark.parametrize("inference_mode", [False, True])
def test_a_direct_call_raises_the_version_of_what_it_writes(inference_mode):
    with torch.inference_mode(inference_mode):
        _, block = compile_as_one_block(lambda x, y: x.add_(y) * 2, torch.ones(3), torch.ones(3))
    x, y = torch.ones(3), torch.ones(3)
    assert block.direct([x, y])[0].tolist() == [4, 4, 4]
    assert x.tolist() == [2, 2, 2] and (x._version, y._version) == (1, 0)


def test_a_direct_call_marks_dynamic_dims_as_the_wrappers_do():
    _, block = compile_as_one_block(lambda x: (x + 1, x.sum()), torch.ones(3), dynamic=True)
    args = [5, torch.ones(5)]
    wrapped, direct = block.call(*args), block.direct(args)
    assert [*map(vars, direct)] == [*map(vars, wrapped)] and vars(direct[0])


@torch.library.custom_op("firesteel_block::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "grad", "autocast"),
    [
        (lambda x: x + 1, True, False),
        (lambda x: x.detach() + 1, True, False),
        (lambda x: x + 1, False, True),
        (lambda x: doubled(x), False, False),
        (lambda x: x[1:], False, False),
    ],
    ids=["training", "autograd_is_on", "autocast_is_on", "users_op", "alias"],
)
def test_other_blocks_need_their_wrappers(function, grad, autocast):
    with torch.autocast("cpu", enabled=autocast):
        _, block = compile_as_one_block(function, torch.ones(3, requires_grad=grad))
    assert block.direct is None


@pytest.mark.parametrize(
    ("relied_on", "fitting", "other_fitting", "unfitting"),
    [(lambda size: size % 4 == 0, 12, 16, 6), (lambda size: size == 8, 8, 8, 12)],
    ids=["multiple", "constant"],
)
def test_admitting_an_instance_guards_its_own_sizes(
    intercept, relied_on, fitting, other_fitting, unfitting
):
    def around(graph, job, compile_graph):
        assert relied_on(graph.graph.find_nodes(op="placeholder")[0].meta["val"])
        return compile_graph(graph, job)

    intercept(around)
    _, block = compile_as_one_block(lambda x: x + 1, torch.ones(8), dynamic=True)
    answers = []

    def backend(gm, example_inputs):
        answers.append(block.admits(example_inputs))
        return gm

    other = torch.compile(lambda y: y + 1, backend=backend, dynamic=True)
    for size in (fitting, other_fitting, unfitting):
        other(torch.ones(size))
    assert answers == [True, False]


def test_a_block_with_an_unbacked_size_serves_only_that_symbol():
    x = torch.ones(4)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    answers = []

    def ask(block, example_inputs):
        answers.append(block.admits(example_inputs))

    _, first = compile_as_one_block(lambda x: x + 1, x, key=b"key", then=ask)
    compile_as_one_block(lambda x: x + 2, x, then=lambda _, examples: ask(first, examples))
    assert answers == [True, False]
    assert cache.open_store().usage().entries == 0


def test_a_block_that_writes_to_shared_memory_serves_nothing_else():
    base, answers = torch.ones(8), []
    compile_as_one_block(
        lambda a, b: a.add_(1) + b,
        base[:4],
        base[4:],
        key=b"key",
        then=lambda block, examples: answers.append(block.admits(examples)),
    )
    assert answers == [False]
    assert cache.open_store().usage().entries == 0


def test_what_cannot_be_pickled_runs_and_is_not_stored(intercept):
    intercept(lambda *_: calling(lambda args: [args[0] + 1]))
    out, _ = compile_as_one_block(lambda x: x + 1, torch.zeros(2), key=b"key")
    assert torch.equal(out, torch.ones(2))
    assert cache.open_store().usage().entries == 0


def test_an_entry_names_memory_formats_through_torch_alone(intercept):
    clone = Invoke(Variable("f"), (Variable("x"),), {"memory_format": torch.channels_last}, "y")
    constants = {"f": OperatorName(("aten", "clone", "default"))}
    intercept(lambda *_: runtime.Program(("x",), (clone,), (Variable("y"),), constants))
    compile_as_one_block(lambda x: x + 1, torch.zeros(1, 1, 1, 1), key=b"key")
    (entry,) = cache.open_store().folder.glob("blocks/*")
    assert b"torch:channels_last" in entry.read_bytes()


def test_a_hit_uses_the_tensors_that_this_graph_holds():
    session = Session()
    for value in (1.0, 2.0):
        graph = torch.fx.Graph()
        graph.output(
            (graph.call_function(torch.add, (graph.placeholder("x"), graph.get_attr("b"))),)
        )
        module = torch.fx.GraphModule({"b": torch.full((2,), value)}, graph)
        block = compile_block(module, [torch.ones(2)], b"key", session)
        assert block.call(torch.ones(2))[0].tolist() == [1 + value] * 2
    assert session.recorder.snapshot().cache_hits == 1


def test_torch_is_left_as_it_was_after_a_failure(intercept):
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    def state():
        return dict(vars(AOTAutogradCache)), torch._functorch.config.get_config_copy()

    def fail(*_):
        raise ZeroDivisionError

    before = state()
    intercept(fail)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ZeroDivisionError"):
        compile_as_one_block(lambda x: x + 1, torch.ones(2))
    assert state() == before


def test_ddp_may_split_the_graph_first():
    from torch._dynamo.backends.distributed import DDPOptimizer

    from firesteel.backend import backend

    model = torch.nn.Sequential(
        *(m for _ in range(3) for m in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
    )
    splitter = DDPOptimizer(bucket_bytes_cap=64, backend_compile_fn=backend, first_bucket_cap=64)
    x = torch.randn(4, 8)
    results = []
    for run in (model, torch.compile(model, backend=splitter.compile_fn)):
        out = run(x)
        results.append((out, torch.autograd.grad(out.sum(), model.parameters())))
    torch.testing.assert_close(*results)
    assert backend.session.recorder.snapshot().graphs > 1

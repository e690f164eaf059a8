"""Feeding the pipeline from `make_fx`, which traces once where Dynamo and AOTAutograd trace thrice.

A function and its gradients make one graph. A test that is about what the front end adds, such as
the split into forward and backward or checks on data, uses `tests.support` instead.
"""

import copy
from collections import Counter

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from firesteel import pipeline, runtime
from firesteel._compat.tensors import fake_results
from firesteel.context.counters import Stats
from firesteel.context.job import Job
from firesteel.context.options import Options
from tests.support import assert_same, observed, tangents_for


class Lowered:
    """A function of tensors, compiled again whenever its arguments fail the guards so far."""

    def __init__(self, fn, dynamic=False, **options):
        self._fn, self._dynamic, self._options = fn, dynamic, Options.parse(None, options)
        self._programs, self._variants = [], []

    def __call__(self, *args):
        inputs, structure = tree_flatten(args)
        # A tensor that is passed twice is traced as one.
        places = {id(x): at for at, x in enumerate(inputs)}
        kinds = structure, [(x.dtype, x.dim(), x.requires_grad, places[id(x)]) for x in inputs]
        for their_kinds, admits, run in self._variants:
            if their_kinds == kinds and admits(inputs):
                return run(inputs)
        admits, run = self._compile(inputs, structure)
        self._variants.append((kinds, admits, run))
        return run(inputs)

    @property
    def stats(self):
        return Stats(
            graphs=len(self._programs),
            kernels=sum(program.kernel_count for program in self._programs),
            fallback_ops=dict(sum((Counter(p.fallback_ops) for p in self._programs), Counter())),
            library_ops=dict(sum((Counter(p.library_ops) for p in self._programs), Counter())),
        )

    def _compile(self, inputs, structure):
        sizes = ShapeEnv()
        mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
        examples = [mode.from_tensor(x, static_shapes=not self._dynamic) for x in inputs]
        returned = []

        def flat(*inputs):
            results, shape = tree_flatten(self._fn(*structure.unflatten(inputs)))
            returned.append(shape)
            return results

        with tracing(TracingContext(mode)), fake_results.as_in_eager():
            with mode, enable_python_dispatcher():
                graph = make_fx(_functional(flat), pipeline.decompositions())(*examples)
            graph.graph.eliminate_dead_code()
            program = pipeline.compile_graph(graph, Job(self._options))
        self._programs.append(program)
        loaded = runtime.load(program)

        def admits(inputs):
            return sizes.evaluate_guards_for_args(examples, inputs, ignore_static=False)

        return admits, torch.no_grad()(lambda inputs: returned[0].unflatten(loaded([*inputs])))


def _functional(fn):
    """Writes to an input end as one `copy_`, as they do in AOTAutograd's graphs."""

    def unwrap(tensor):
        torch._sync(tensor)
        return torch._from_functional_tensor(tensor.elem)

    def functional(*inputs):
        with FunctionalTensorMode():
            wrapped = [FunctionalTensor.to_functional(x) for x in inputs]
            results = tree_map_only(FunctionalTensor, unwrap, fn(*wrapped))
            written = [
                (x, unwrap(wrapper))
                for x, wrapper in zip(inputs, wrapped)
                if torch._functionalize_has_data_mutation(wrapper.elem)
            ]
        for x, value in written:
            x.copy_(value)
        return results

    return functional


def assert_matches_eager(fn, *args, dynamic=False, fallbacks=(), options=None, **tolerance):
    """Compares results, writes and gradients. `fallbacks` names the ops that are to run in ATen."""
    return assert_all_match_eager(
        fn, [args], dynamic=dynamic, fallbacks=fallbacks, options=options, **tolerance
    )


def assert_all_match_eager(fn, calls, dynamic=False, fallbacks=(), options=None, **tolerance):
    """Takes each tuple of arguments in turn. Returns the stats of all that was compiled."""

    def with_gradients(args, tangents):
        results = tree_leaves(fn(*args))
        if not tangents:
            return results, []
        outputs, trained = _differentiable(results), _differentiable(tree_leaves(args))
        return results, torch.autograd.grad(outputs, trained, tangents, allow_unused=True)

    ours = Lowered(with_gradients, dynamic, **(options or {}))
    for args in calls:
        want = observed(fn, args)
        args = copy.deepcopy(args)
        inputs = tree_leaves(args)
        trained = _differentiable(inputs)
        outputs = _differentiable(want[: len(want) - len(inputs) - len(trained)])
        # AOTAutograd, too, lays a tangent out like its result.
        tangents = [torch.empty_like(y).copy_(t) for y, t in zip(outputs, tangents_for(outputs))]
        results, gradients = ours(args, tangents)
        for x, gradient in zip(trained, gradients):
            if gradient is not None:
                x.backward(gradient.clone())
        got = [*results, *inputs, *(x.grad for x in trained)]
        assert_same(*tree_map_only(torch.Tensor, torch.detach, (got, want)), **tolerance)
    assert set(ours.stats.fallback_ops) == set(fallbacks), ours.stats.fallback_ops
    return ours.stats


def assert_raises_like_eager(fn, good, bad, **options):
    """Compiled on the `good` arguments, it raises on the `bad` ones what eager raises."""
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*copy.deepcopy(bad))
    ours = Lowered(fn, **options)
    ours(*copy.deepcopy(good))
    with pytest.raises(eager.type) as raised:
        ours(*copy.deepcopy(bad))
    assert type(raised.value) is eager.type


def _differentiable(values):
    return [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]

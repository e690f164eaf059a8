"""Random programs give eager's results. Set FUZZ_EXAMPLES for a long run with fresh seeds."""

import os

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from firesteel import pipeline
from firesteel._compat.runtime import assert_layout
from firesteel.targets.choice import TARGETS
from tests.programs import random_program
from tests.support import assert_same, compiled, observed

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))


def assert_runs_as_eager(program, backend):
    torch.compiler.reset()
    assert_same(
        observed(backend(program.function(), program.dynamic), program.args),
        observed(program.function(), program.args),
    )


def aot_eager(fn, dynamic):
    """As torch's, but it also fails where the strides that torch traced are not the real ones."""

    def compiler(gm, example_inputs):
        def run(*args):
            results = gm(*args)
            for result, node in zip(results, gm.graph.output_node().args[0]):
                if isinstance(result, torch.Tensor) and not dynamic:
                    assert_layout(result, tuple(result.shape), node.meta["val"].stride())
            return results

        return make_boxed_func(run)

    backend = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True)
    return torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)


def check(program, **options):
    try:
        assert_runs_as_eager(program, lambda fn, dynamic: compiled(fn, dynamic, **options))
    except Exception:
        try:
            assert_runs_as_eager(program, aot_eager)
        except Exception:
            assume(False)  # torch's own tracing is what differs from eager.
        raise


@pytest.mark.slow
@pytest.mark.parametrize("target", ["llvm", "interpreter", "triton"])
@settings(
    max_examples=EXAMPLES or 15,
    derandomize=not EXAMPLES,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(program=st.randoms(use_true_random=True).map(random_program))
def test_a_random_program_matches_eager(target, monkeypatch, program):
    monkeypatch.setattr(
        pipeline, "targets_for", lambda options: lambda device: TARGETS[target](options)
    )
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    check(program)

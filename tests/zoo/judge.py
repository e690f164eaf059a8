"""Decides one model: whether a training step matches eager, and whether its layers share."""

import contextlib
import copy
import functools
import logging
import math
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import firesteel
from firesteel.blocks.layers import LAYER_CALL, layer_nodes
from firesteel.regions.groups import Groups
from firesteel.regions.sharing import ModelBackend
from tests.zoo.specimens import CannotBuild, brief, build

# Of a tensor's largest element. A whole model gathers more rounding than one op does.
_TOLERANCE = 1e-3
# Past that, a tensor may be this many times as far from the float64 result as eager's is.
_LEEWAY = 10
# Rounding may put one of a million values on the other side of a ReLU's kink, which changes the
# gradients by much. A fault shows in the same tensor on each of this many pictures.
_DRAWS = 5


@dataclass
class Verdict:
    model: str
    # Why there is nothing to compare, why firesteel fails, and why `aot_eager` then does.
    unbuilt: str = ""
    failure: str = ""
    torch_failure: str = ""
    inputs: list[str] = field(default_factory=list)
    # Calls of layers that are built like another, and those of them that reused a trace.
    repeats: int = 0
    reuses: int = 0
    refusals: list[str] = field(default_factory=list)
    graphs: int = 0
    fallbacks: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def outcome(self):
        if self.unbuilt:
            return "not built"
        if self.failure:
            return "torch fails" if self.torch_failure else "failed"
        return "matches"

    @property
    def differs(self):
        return self.failure.startswith(("result ", "buffer ", "gradient "))

    @property
    def has_break(self):
        """Whether Dynamo cannot trace a layer, or the loop over them, in one piece."""
        return any("graph break in" in text for text in self.refusals)

    @property
    def shares(self):
        return self.reuses > 0 and not self.refusals


def judge(name, backend="firesteel"):
    verdict, start = Verdict(name), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        try:
            model, inputs = build(name)
        except CannotBuild as error:
            verdict.unbuilt = str(error)
        else:
            compare(verdict, model, inputs, backend)
    verdict.seconds = round(time.process_time() - start, 2)
    return verdict


def compare(verdict, model, inputs, backend="firesteel"):
    verdict.inputs = sorted(inputs)
    try:
        eager, ours = copy.deepcopy(model), copy.deepcopy(model)
        with _counting_repeats(verdict, eager):
            want = _step(eager, inputs)
    except Exception as error:
        verdict.unbuilt = brief(error)
        return
    torch.compiler.reset()
    firesteel.reset()
    if backend == "firesteel":
        compiled = firesteel.compile(ours, options={"eager_random": True})
    else:
        compiled = torch.compile(ours, backend=backend)
    try:
        with _watching(verdict):
            got = _step(compiled, inputs)
        stats = firesteel.stats()
        verdict.graphs, verdict.fallbacks = stats.graphs, sorted(stats.fallback_ops)
        found = dict(differences(got, want, functools.cache(lambda: _exact(model, inputs))))
        for seed in range(1, _DRAWS):
            if found and all(name.startswith("gradient") for name in found):
                torch.manual_seed(seed)
                others = _with_floats(torch.randn_like, inputs)
                exact = functools.cache(functools.partial(_exact, model, others))
                again = dict(differences(_step(compiled, others), _step(eager, others), exact))
                found = {name: text for name, text in found.items() if name in again}
        verdict.failure = next((f"{name}: {text}" for name, text in found.items()), "")
    except Exception as error:
        verdict.failure = brief(error)
    if backend == "firesteel" and not (verdict.failure or verdict.graphs):
        verdict.failure = "nothing was compiled"


def _step(model, inputs):
    """The results, then the buffers, and then the gradients, each by a name."""
    model.zero_grad()
    torch.manual_seed(0)
    results = tree_leaves(model(**copy.deepcopy(inputs)))
    trained = [x for x in results if torch.is_tensor(x) and x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    tangents = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in trained]
    torch.autograd.backward(trained, tangents)
    named = [
        *((f"result {at}", x) for at, x in enumerate(results)),
        *((f"buffer {name}", x) for name, x in model.named_buffers()),
        *((f"gradient {name}", x.grad) for name, x in model.named_parameters()),
    ]
    return {name.replace("_orig_mod.", ""): x for name, x in named}


def _with_floats(change, inputs):
    return tree_map_only(torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, inputs)


def _exact(model, inputs):
    with contextlib.suppress(Exception):
        return _step(copy.deepcopy(model).double(), _with_floats(torch.Tensor.double, inputs))
    return {}


@contextlib.contextmanager
def _counting_repeats(verdict, model):
    plan, called = Groups(), Counter()
    plan.add(model)

    def count(module, args):
        called[plan.group_of.get(id(module))] += 1

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield
    verdict.repeats = sum(n for group, n in called.items() if group is not None and n > 1)


@contextlib.contextmanager
def _watching(verdict):
    """Counts the reused traces in each graph, and keeps the reasons that the log gives."""
    compile_graph = ModelBackend.__call__

    def counted(self, gm, *args, **kwargs):
        templates = [id(node.meta[LAYER_CALL].template) for node in layer_nodes(gm.graph)]
        compiled = compile_graph(self, gm, *args, **kwargs)
        verdict.reuses += len(templates) - len(set(templates))
        return compiled

    def keep(record):
        text = record.getMessage()
        if ("by itself" in text or "graph break in" in text) and text not in verdict.refusals:
            verdict.refusals.append(text)

    log, handler = logging.getLogger("firesteel"), logging.Handler()
    handler.emit, level = keep, log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        # A frame that came from the cache would say nothing of its layers.
        with (
            mock.patch.object(ModelBackend, "__call__", counted),
            mock.patch("firesteel.frames.serving._key", return_value=None),
        ):
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def differences(got, want, exact):
    """Yields the name of each value that differs, and how. `exact()` gives the float64 run."""
    if unpaired := sorted(got.keys() ^ want.keys()):
        yield unpaired[0], "only one of the two has it"
        return
    # A gradient that is zero on paper is all rounding, of terms as large as the other gradients.
    sizes = [_size(x) for name, x in want.items() if name.startswith("gradient") and x is not None]
    noise = 1e-6 * max(sizes, default=0)
    for name, theirs in want.items():
        ours = got[name]
        if ours is None and theirs is None:
            continue
        if name.startswith("gradient") and theirs is None and not ours.any():
            continue  # AOTAutograd gives zeros to what only an unused output depends on.
        if _facts(ours) != _facts(theirs):
            yield name, f"{_facts(ours)}, but in eager {_facts(theirs)}"
            continue
        if not torch.is_tensor(theirs):
            continue
        allowed = _TOLERANCE * _size(theirs) + (noise if name.startswith("gradient") else 1e-7)
        if (error := _distance(ours, theirs)) <= allowed * _is_inexact(theirs):
            continue
        truth = exact().get(name)
        is_known = torch.is_tensor(truth) and truth.shape == theirs.shape
        if not (is_known and _distance(ours, truth) <= _LEEWAY * _distance(theirs, truth)):
            yield name, f"off by {error:.3g}, where the largest is {_size(theirs):.3g}"


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _facts(value):
    if torch.is_tensor(value):
        return value.dtype, tuple(value.shape), value.requires_grad
    return value if isinstance(value, int | str) else type(value).__name__


def _size(tensor):
    tensor = tensor.detach().to_dense()
    is_measurable = tensor.numel() and _is_inexact(tensor)
    return tensor.abs().nan_to_num(0, 0, 0).max().item() if is_measurable else 0


def _distance(ours, theirs):
    ours, theirs = ours.detach().to_dense(), theirs.detach().to_dense()
    if not _is_inexact(theirs):
        return float((ours != theirs).sum())
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    gaps = (ours - theirs).abs().masked_fill(is_same, 0).nan_to_num(math.inf, math.inf)
    return gaps.max().item() if gaps.numel() else 0

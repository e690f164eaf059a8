"""torch's own operator and module tests, as cases that each hold a few calls."""

import random
import sys
import zlib
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

DTYPES = ("float32", "bfloat16", "int64", "bool")
SHAPES = ("static", "dynamic")

ENTRIES = {
    "op": {info.full_name: info for info in op_db},
    "module": {info.name: info for info in module_db},
}


class Case(NamedTuple):
    source: str
    entry: str
    dtype: str
    shapes: str = "static"
    target: str = "llvm"  # "triton" is Triton's interpreter, and "cuda" is Triton on a GPU.

    def __str__(self):
        return "/".join(self)

    @property
    def info(self):
        return ENTRIES[self.source][self.entry]

    @property
    def device(self):
        return "cuda" if self.target == "cuda" else "cpu"


class Call(NamedTuple):
    function: Any
    args: tuple
    kwargs: dict


def all_cases(sources=tuple(ENTRIES), dtypes=DTYPES, shapes=SHAPES, target="llvm"):
    cases = [
        Case(source, entry, dtype, kind, target)
        for source in sources
        for kind in shapes
        for dtype in dtypes
        for entry in ENTRIES[source]
    ]
    return [case for case in cases if _is_supported(case)]


def _is_supported(case):
    dtype = getattr(torch, case.dtype)
    if case.source == "module":
        return dtype.is_floating_point
    return dtype in case.info.supported_dtypes(case.device)


def calls_of(case, limit, seed=0):
    """At most `limit` of the case's samples, by their position among all of them."""
    torch.manual_seed(seed)
    random.seed(seed)
    make = _op_calls if case.source == "op" else _module_calls
    calls = dict(enumerate(make(case.info, case.device, getattr(torch, case.dtype))))
    return _varied(calls, limit, random.Random(zlib.crc32(f"{case}/{seed}".encode())))


def _op_calls(info, device, dtype):
    differentiable = dtype.is_floating_point and dtype in info.supported_backward_dtypes(device)
    for sample in info.sample_inputs(device, dtype, requires_grad=differentiable):
        yield Call(info.op, (sample.input, *sample.args), dict(sample.kwargs))


def _module_calls(info, device, dtype):
    for training in (True, False) if info.train_and_eval_differ else (True,):
        samples = info.module_inputs_func(
            info, device=device, dtype=dtype, requires_grad=True, training=training
        )
        for sample in samples:
            made, given = sample.constructor_input, sample.forward_input
            if given is not None:
                module = (
                    info.module_cls(*made.args, **made.kwargs).to(device, dtype).train(training)
                )
                if info.is_lazy:
                    module(*given.args, **given.kwargs)
                yield Call(module, given.args, given.kwargs)


def _varied(calls, limit, generator):
    """Each pick adds the most that the earlier ones lack. The first has real work in it."""
    if limit is None or len(calls) <= limit:
        return calls
    waiting = generator.sample(sorted(calls), len(calls))
    traits = {position: _traits(calls[position]) for position in waiting}
    chosen = [max(waiting, key=lambda at: _has_work(calls[at]))]
    while len(chosen) < limit:
        seen = set().union(*(traits[at] for at in chosen))
        rest = [at for at in waiting if at not in chosen]
        chosen.append(max(rest, key=lambda at: min(len(traits[at] - seen), 3)))
    return {position: calls[position] for position in sorted(chosen)}


def _has_work(call):
    tensors = [x for x in tree_leaves(call.args) if isinstance(x, torch.Tensor)]
    return all(x.numel() for x in tensors) and any(x.numel() > 1 for x in tensors)


def _traits(call):
    traits = set()
    for name, argument in (*enumerate(call.args), *call.kwargs.items()):
        for leaf in tree_leaves(argument):
            if isinstance(leaf, torch.Tensor):
                traits.add((name, leaf.dim(), leaf.dtype, min(leaf.numel(), 2)))
            else:
                traits.add((name, repr(leaf)))
    if isinstance(call.function, torch.nn.Module):
        traits |= {call.function.training, *repr(call.function).split(",")}
    return traits


@contextmanager
def traceable_random_ops():
    """torch's entries reseed around a random op, which Dynamo cannot trace. We seed outside."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(module):
                stack.enter_context(mock.patch.object(module, "wrapper_set_seed", _just_call))
        yield


def _just_call(op, *args, **kwargs):
    return op(*args, **kwargs)

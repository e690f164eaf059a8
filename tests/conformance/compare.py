"""Running calls, and finding what differs between two runs."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map

from firesteel._compat.tensors.examples import storage_of
from tests.conformance.cases import Call

# A result further from eager's than `assert_close` allows may be this many times as far from the
# float64 result as eager's worst element is.
LEEWAY = 3
_RELATIVE = {torch.bfloat16: 1.6e-2, torch.float16: 1e-3, torch.float32: 1.3e-6}
_ABSOLUTE = 1e-5


def call_each(calls):
    return [function(*args, **kwargs) for function, args, kwargs in calls]


def observe(run, calls, wide=False):
    """For each call, on copies of its arguments: its results, those copies, and their gradients."""
    calls = [_copied(call, wide) for call in calls]
    torch.manual_seed(0)
    results = [tree_leaves(result) for result in run([tuple(call) for call in calls])]
    pairs = [pair for returned in results for pair in _with_tangents(returned)]
    if pairs:
        torch.autograd.backward(*zip(*pairs))
    observed = []
    for call, returned in zip(calls, results, strict=True):
        inputs = _tensors_of(call)
        gradients = [x.grad for x in inputs if x.is_leaf and x.requires_grad]
        parts = {"result": returned, "input": inputs, "gradient": gradients}
        observed.append({f"{k} {at}": x for k, part in parts.items() for at, x in enumerate(part)})
    return observed


def without_gradients(call):
    detached = tree_map(lambda x: x.detach() if torch.is_tensor(x) else x, (call.args, call.kwargs))
    return Call(call.function, *detached)


def _tensors_of(call):
    tensors = [x for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, torch.Tensor)]
    if isinstance(call.function, torch.nn.Module):
        tensors += [*call.function.parameters(), *call.function.buffers()]
    return tensors


def _copied(call, wide):
    # A copy keeps its strides, its place in its storage, and whom it shares that with.
    storages, copies = {}, {}

    def duplicate(x):
        if isinstance(x, torch.dtype) and wide and x.is_floating_point:
            return torch.float64
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in copies:
            plain = x.detach()
            made = copy.deepcopy(plain, storages) if x.layout is torch.strided else plain.clone()
            made = made.double() if wide and x.is_floating_point() else made
            copies[id(x)] = made.requires_grad_(x.requires_grad)
        return copies[id(x)]

    function = call.function
    if isinstance(function, torch.nn.Module):
        function = copy.deepcopy(function).double() if wide else copy.deepcopy(function)
    return Call(function, *tree_map(duplicate, (call.args, call.kwargs)))


def _with_tangents(results):
    generator = torch.Generator().manual_seed(0)
    for result in results:
        if isinstance(result, torch.Tensor) and result.requires_grad:
            # Every float type holds these exactly, so the float64 run gets the same ones.
            tangent = torch.randn(result.shape, generator=generator).bfloat16()
            yield result, tangent.to(result.device, result.dtype)


def differences(got, want, exact):
    """What differs, by its kind. `exact()` gives the float64 run; None ignores values."""
    if got.keys() != want.keys():
        return {"structure": f"{list(got)}, but in eager {list(want)}"}
    found = {}
    for name, theirs in want.items():
        ours = got[name]
        facts, expected = _facts(ours, got), _facts(theirs, want)
        for kind in expected:
            if facts.get(kind) != expected[kind]:
                found.setdefault(kind, f"{name}: {facts.get(kind)}, but in eager {expected[kind]}")
        comparable = all(facts.get(kind) == expected.get(kind) for kind in ("type", "shape"))
        if exact and comparable and (message := _value_difference(ours, theirs, exact, name)):
            found.setdefault("values", f"{name}: {message}")
    return found


def _facts(value, everything):
    if not isinstance(value, torch.Tensor):
        return {"type": type(value)}
    facts = {"type": (value.dtype, value.layout, value.device), "shape": value.shape}
    facts["requires_grad"] = value.requires_grad
    if value.layout is torch.strided and value.numel():
        facts["strides"] = [step for size, step in zip(value.shape, value.stride()) if size > 1]
        facts["aliasing"] = [name for name, x in everything.items() if _share_memory(x, value)]
    return facts


def _share_memory(other, tensor):
    has_elements = isinstance(other, torch.Tensor) and other.numel() > 0
    return has_elements and storage_of(other) == storage_of(tensor)


def _value_difference(ours, theirs, exact, name):
    if not isinstance(theirs, torch.Tensor):
        return None if ours == theirs or theirs != theirs else f"{ours}, but in eager {theirs}"
    relative = _RELATIVE.get(theirs.dtype.to_real() if theirs.is_complex() else theirs.dtype, 1e-7)
    ours, theirs = _widened(ours), _widened(theirs)
    if not theirs.is_floating_point():
        good = ours == theirs
    else:
        good = torch.isclose(ours, theirs, relative, _ABSOLUTE, equal_nan=True)
        truth = None if good.all() else exact().get(name)
        if truth is not None and (truth := _widened(truth)).shape == theirs.shape:
            slack = (theirs - truth).abs().nan_to_num(0, 0, 0).max().item()
            good |= torch.isclose(ours, truth, relative, _ABSOLUTE + LEEWAY * slack, equal_nan=True)
    if good.all():
        return None
    first = f"{ours[~good][0].item()}, but in eager {theirs[~good][0].item()}"
    return f"{(~good).sum().item()} of {good.numel()} differ, such as {first}"


def _widened(tensor):
    tensor = tensor.detach().to_dense().cpu()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj().to(torch.complex128))
    return tensor.double() if tensor.is_floating_point() else tensor

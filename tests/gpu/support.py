"""Comparing with eager at sizes where a GPU's sums come in another order."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

BF16, F16 = torch.bfloat16, torch.float16
GRAPHS = "reduce-overhead"
MODES = ("default", GRAPHS)


def compiled(function, mode=None, **settings):
    return torch.compile(function, backend="firesteel", mode=mode, **settings)


def randn(device, *shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)


def assert_near(got, want, share=None):
    """Integers are equal, and floats differ by at most a share of the largest finite one."""
    for at, (ours, theirs) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        room = 0
        if torch.is_tensor(theirs) and theirs.is_floating_point() and theirs.numel():
            usual = {BF16: 3e-2, F16: 4e-3}.get(theirs.dtype, 2e-4)
            peak = theirs.detach().nan_to_num(0, 0, 0).abs().max().item()
            room = peak * (usual if share is None else share)
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=room, equal_nan=True, msg=f"Value {at}: {{}}".format
        )


def with_gradients(function, args, module=None):
    """The results, and the gradients of the arguments and of the module's parameters."""
    results = function(*args)
    leaves = [*args, *(module.parameters() if isinstance(module, nn.Module) else ())]
    wanted = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    ends = [y for y in tree_leaves(results) if y.requires_grad]
    seeds = [torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype) for y in ends]
    return results, torch.autograd.grad(ends, wanted, seeds) if ends else ()


def assert_like_eager(function, *args, share=None, mode=None, calls=1, **settings):
    ours = compiled(function, mode, **settings)
    for _ in range(calls):
        got = with_gradients(ours, args, function)
        assert_near(got, with_gradients(function, args, function), share)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(128), nn.Linear(128, 384), nn.Linear(128, 128)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(F.gelu(mixed.transpose(1, 2).flatten(2)))


def transformer(device, depth=4):
    return nn.Sequential(*[Attention() for _ in range(depth)]).to(device, BF16)


def assert_trains_like(ours, theirs, owners, steps=4):
    """Both take a `transformer`'s input. `owners` hold the parameters of each."""
    device = next(owners[0].parameters()).device
    for _ in range(steps):
        x = randn(device, 2, 128, 128, dtype=BF16, grad=True)
        assert_near(*[with_gradients(f, [x], m) for f, m in zip((ours, theirs), owners)], 0.12)

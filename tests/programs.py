"""Random small programs of views, in-place updates, broadcasts and reductions, as Python source."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

# Around the vector widths, with enough divisors for reshapes to cut across dims.
SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 6, 7, 8, 8, 9, 12, 16, 17, 33)
DTYPES = (*[torch.float32] * 6, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.bool)
MOST_ELEMENTS = 5000


@dataclass(repr=False)
class Program:
    source: str
    args: tuple
    dynamic: bool

    def function(self):
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        return scope["program"]

    def __repr__(self):
        args = [(a.dtype, list(a.shape), a.stride(), a.requires_grad) for a in self.args]
        return f"\n{self.source}# args={args} dynamic={self.dynamic}"


def random_program(random, longest=14):
    """Each line is tried in eager as it is drawn, and dropped if eager refuses it."""
    shape = [random.choice(SIZES) for _ in range(random.randint(1, 4))]
    training = random.random() < 0.25
    args = tuple(_tensor(random, shape, training) for _ in range(random.randint(1, 3)))
    pool = {f"x{at}": _same_layout(arg) for at, arg in enumerate(args)}
    lines = [f"def program({', '.join(pool)}):"]
    for _ in range(random.randint(2, longest)):
        names = list(pool)
        a, b, c = (random.choice(names[-3:] if random.random() < 0.6 else names) for _ in "abc")
        kind = random.choice(KINDS)
        text = kind(random, a, b, c, pool[a])
        if kind is _update and training:
            continue
        try:
            value = eval(text, {"torch": torch, "F": F, **pool})
        except (RuntimeError, IndexError, TypeError, ValueError, NotImplementedError):
            continue
        if value.numel() <= 4 * MOST_ELEMENTS or kind is _update:
            name = f"x{len(pool)}"
            pool[name] = value
            lines.append(f"    {name} = {text}")
    returned = [name for name in list(pool)[len(args) : -1] if random.random() < 0.25]
    lines.append(f"    return {', '.join([*returned, list(pool)[-1]])}, x0.sum()\n")
    return Program("\n".join(lines), args, dynamic=random.random() < 0.2)


def _same_layout(tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    return copy.copy_(tensor.detach())


def _tensor(random, shape, training):
    """Small whole numbers, whose sums are exact in any order."""
    shape = [size if random.random() < 0.85 else 1 for size in shape]
    shape = shape[random.randrange(len(shape) + 1) :] if random.random() < 0.2 else shape
    while math.prod(shape) > MOST_ELEMENTS:
        shape = shape[1:]
    order = random.sample(range(len(shape)), len(shape))
    order = order if random.random() < 0.4 else sorted(order)
    gap = random.choice((1, 1, 1, 2))
    generator = torch.Generator().manual_seed(random.randrange(1000))
    values = torch.randint(-4, 5, [shape[dim] for dim in order] + [gap], generator=generator)
    values = values.to(torch.float64 if training else random.choice(DTYPES))
    if values.is_floating_point() and values.numel() and not training and random.random() < 0.2:
        special = random.choice((math.nan, math.inf, -math.inf))
        values.view(-1)[random.randrange(values.numel())] = special
    tensor = values[..., gap - 1].permute([order.index(dim) for dim in range(len(shape))])
    return tensor.requires_grad_(training)


def _dim(random, tensor):
    return random.randrange(max(tensor.ndim, 1))


def _slice(random, tensor):
    start, stop = random.choice(("", "1", "2", "-3")), random.choice(("", "", "-1", "4"))
    return ":, " * _dim(random, tensor) + f"{start}:{stop}:{random.choice((1, 1, 2, 3))}"


def _pointwise(random, a, b, c, tensor):
    return random.choice(
        (
            *(f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{a} * 2 + 1", f"-{a}", f"{a}.abs()"),
            *(f"torch.maximum({a}, {b})", f"{a} > {b}", f"torch.where({a} > 0, {b}, {c})"),
            *(f"{a}.relu()", f"{a}.clone()", f"{a}.contiguous()", f"{a} // 3", f"{a} % 5"),
            *(f"{a}.clamp(-2, 3)", f"{a}.double()", f"({a} > 0).float()", f"{a}.flatten() + 1"),
            f"torch.zeros_like({a})",
            f"{a} + torch.arange({a}.shape[-1])",
        )
    )


def _view(random, a, b, c, tensor):
    dim, other = _dim(random, tensor), _dim(random, tensor)
    factor = random.choice((2, 3, 4))
    return random.choice(
        (
            *(f"{a}.transpose({dim}, {other})", f"{a}[{_slice(random, tensor)}]"),
            *(f"{a}.unsqueeze({dim})", f"{a}.select({dim}, -1)", f"{a}.flatten({dim})"),
            *(f"{a}.reshape(-1, {factor})", f"{a}.reshape({factor}, -1)"),
            *(f"{a}.unflatten({dim}, ({factor}, -1))", f"{a}.reshape({b}.shape)"),
            *(f"{a}.chunk(2, {dim})[-1]", f"{a}.diagonal(0, {dim}, {other})"),
            *(f"{a}.expand_as({b}) + 0", f"{a}.unfold({dim}, 2, 1) + 0"),
        )
    )


def _reduction(random, a, b, c, tensor):
    dim, other = _dim(random, tensor), _dim(random, tensor)
    keep = f"keepdim={random.random() < 0.6}"
    return random.choice(
        (
            *(f"{a}.sum({dim}, {keep})", f"{a}.amax({dim}, {keep})", f"{a}.sum()"),
            *(f"{a}.sum(({dim}, {other}), {keep})", f"{a}.argmax({dim}, {keep})"),
            *(f"{a} - {a}.amin({dim}, keepdim=True)", f"{a} * {a}.sum({dim}, keepdim=True)"),
            *(f"{a}.any({dim}, {keep})", f"{a}.cumsum({dim})", f"{a}.double() @ {b}.double().mT"),
        )
    )


def _movement(random, a, b, c, tensor):
    dim = _dim(random, tensor)
    positions = f"torch.arange(5) * 3 % {a}.shape[{dim}]"
    return random.choice(
        (
            *(f"torch.cat([{a}, {b}], {dim})", f"torch.cat([-{a}, {a} + 1, {a}], {dim})"),
            *(f"torch.stack([{a}, {a} * 2], {dim})", f"{a}.flip({dim})", f"{a}.roll(1, {dim})"),
            *(f"F.pad({a}, (1, {random.choice((-1, 0, 2))}), value=1)", f"{a}.tril()"),
            *(f"{a}.index_select({dim}, {positions})", f"{a}.repeat({a}.ndim * [1] + [2])"),
            f"{a}.index_add({dim}, {positions}, {a}.index_select({dim}, {positions}))",
        )
    )


def _update(random, a, b, c, tensor):
    # Operands are computed first, since eager's result is undefined when they overlap the target.
    part = f"{a}[{_slice(random, tensor)}]"
    return random.choice(
        (
            *(f"{a}.add_({b}.clone())", f"{a}.mul_(2)", f"{a}.copy_({b}.clone())"),
            *(f"{part}.fill_(3)", f"{part}.add_(1)", f"{part}.copy_({b}.sum())", f"{a}.zero_()"),
            *(f"{a}.copy_({a}.flip(-1))", f"{a}.copy_({a}.mT.clone())"),
            f"{a}.index_fill_({_dim(random, tensor)}, torch.tensor([0]), 2)",
        )
    )


KINDS = (*[_pointwise] * 4, *[_view] * 3, *[_reduction] * 2, *[_movement] * 2, *[_update] * 2)

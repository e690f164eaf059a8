"""`_foreach_*` ops: each member is lowered as the plain op, and then fuses like any other."""

from collections.abc import Mapping

import torch

from ...ir.plan import Argument, View
from ..op import Family, Lowering, Op

_UNARY = (
    *("abs", "neg", "sign", "reciprocal", "sqrt", "rsqrt", "sigmoid", "zero", "clone"),
    *("ceil", "floor", "round", "trunc", "frac", "erf", "erfc", "lgamma"),
    *("exp", "expm1", "log", "log10", "log1p", "log2"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
# The op for one member, by the list op's packet or overload. Each takes numbers and tensors alike.
_MEMBERS = {
    **{name: f"{name}.default" for name in (*_UNARY, "addcmul", "addcdiv", "copy", "max")},
    **{name: f"{name}.Tensor" for name in ("add", "sub", "mul", "div", "lerp")},
    **dict.fromkeys(("maximum", "clamp_min"), "maximum.default"),
    **dict.fromkeys(("minimum", "clamp_max"), "minimum.default"),
    **dict.fromkeys(("pow.Scalar", "pow.ScalarList"), "pow.Tensor_Scalar"),
    **dict.fromkeys(("pow.List", "pow.ScalarAndTensor"), "pow.Tensor_Tensor"),
    "norm": "linalg_vector_norm.default",
}


def foreach_lowerings(plain: Mapping[str, Lowering]) -> Family:
    lowers = Family()
    for name, member in _MEMBERS.items():
        packet = member.partition(".")[0]
        if lowering := plain.get(f"aten::{member}") or plain.get(f"aten::{packet}"):
            lowers(f"_foreach_{name}")(_each(member, lowering))
    return lowers


def _each(member: str, lowering: Lowering) -> Lowering:
    def lower_members(op: Op, *args: Argument, **kwargs: Argument) -> list[Argument]:
        packet, overload = member.split(".")
        target = getattr(getattr(torch.ops.aten, packet), overload)
        if packet in ("addcmul", "addcdiv") and isinstance(args[-1], View):
            args = (*args[:-1], _elements(args[-1], len(op.example)))
        if packet == "linalg_vector_norm" and len(args) > 2:
            args, kwargs = args[:2], {"dtype": args[2]}
        results = []
        for position, example in enumerate(op.example):
            part = op.part(target, example)
            members = [arg[position] if isinstance(arg, list | tuple) else arg for arg in args]
            results.append(lowering(part, *members, **kwargs))
            part.flush()
        return results

    return lower_members


def _elements(factors: View, count: int) -> list[View]:
    """Splits a tensor that holds one number for each member."""
    return [factors.restrided((), (), at * factors.strides[0]) for at in range(count)]

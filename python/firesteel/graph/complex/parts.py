"""The real nodes that compute one complex node's result from the parts of its operands."""

import operator
from collections.abc import Callable

import torch
from torch.fx import Node, map_arg

from ..._compat.ops.operators import OpOverload, common_dtype, is_operator, schema_of
from ...pytree import tree_leaves
from ..editing import Inserter, arguments, example
from . import formulas
from .terms import Pair, RealTerm, constant

aten = torch.ops.aten

COMPLEX = (torch.complex64, torch.complex128)
# The real and the imaginary part of nodes. For a node with several results, each has as many.
Parts = dict[Node, tuple[Node, Node]]

RESHAPES = (aten.view.default, aten._unsafe_view.default)
_VIEWS = {
    *(aten.alias, aten.detach, aten.squeeze, aten.unsqueeze, aten.expand, aten.permute, aten.t),
    *(aten.transpose, aten.slice, aten.select, aten.diagonal, aten.unfold),
    *(aten.split, aten.split_with_sizes, aten.unbind),
}
# These treat the two parts alike and apart.
_LINEAR = {
    *(aten.clone, aten.sum, aten.cumsum, aten.flip, aten.roll, aten.repeat, aten.tril, aten.triu),
    *(aten.index, aten.index_select, aten.gather, aten.embedding),
    *(aten.slice_backward, aten.select_backward),
}
_ZEROS = {aten.zeros, aten.zeros_like, aten.new_zeros}
# So do these, once all of their tensors have the result's type.
_JOINS = {aten.cat, aten.stack, aten.copy, aten.slice_scatter, aten.select_scatter}
# And these, once the number at this position is split too.
_FILLS: dict[object, int] = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.new_full.default: 2,
    aten.masked_fill.Scalar: 2,
    aten.constant_pad_nd.default: 2,
}


def is_complex(node: object) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.is_complex()


def is_view(node: Node) -> bool:
    if is_operator(node.target):
        return node.target.is_view or node.target in RESHAPES
    return node.target is operator.getitem


def _is_mask(node: Node) -> bool:
    return example(node).dtype in (torch.bool, torch.uint8)


class Splitter:
    """Inserts, ahead of one node, the real nodes that stand for it.

    `known` has the parts that rules have computed, and `loaded` gains those read from memory.
    """

    def __init__(self, node: Node, known: Parts, loaded: Parts) -> None:
        self._node, self._known, self._loaded = node, known, loaded
        self._insert = Inserter(node)
        self._device = next(x.device for x in tree_leaves(example(node)) if torch.is_tensor(x))

    def result(self) -> Pair | RealTerm | None:
        """Compute both parts, or the result itself if that is real. None if there is no rule."""
        node, op = self._node, self._node.target
        if op is aten.view_as_complex.default:
            return self._columns(arguments(node)[0])
        if is_view(node):
            return self._viewed() if node.args[0] in self._known else None
        if not is_operator(op) or any(parameter.is_out for parameter in schema_of(op).arguments):
            return None
        if op in formulas.FORMULAS:
            return self._pointwise(op)
        if op is aten._to_copy.default:
            return self._converted()
        return self._fresh(op) if is_complex(node) else None

    def _viewed(self) -> Pair | None:
        op, (source, *rest) = self._node.target, arguments(self._node)
        assert callable(op)
        if not is_operator(op) or op.overloadpacket in _VIEWS:
            return self._each_part(op)
        if op is aten._conj.default:
            real, imag = self._parts(source)
            return Pair(real, -imag)
        if op in RESHAPES:
            # A part need not lie like the whole. The copy costs nothing once it is inlined.
            copies = [self._insert.contiguous_copy(part.node()) for part in self._parts(source)]
            return Pair(*(self._term(self._insert.call(op, copy, *rest)) for copy in copies))
        return None

    def _fresh(self, op: OpOverload) -> Pair | None:
        node, dtype = self._node, example(self._node).dtype.to_real()
        if op is aten.where.self:
            condition, *choices = arguments(node)
            return formulas.choose(self._term(condition), *(self._pair(x, dtype) for x in choices))
        if op is aten.pow.Tensor_Scalar and node.args[1] == 2:
            base = self._pair(node.args[0], dtype)
            return formulas.multiply(base, base)
        if op.overloadpacket in _JOINS:
            return self._each_part(op, dtype, joins=True)
        if op in _FILLS:
            is_known = all(isinstance(x, int | float | complex) for x in node.args[_FILLS[op] :])
            return self._each_part(op, dtype) if is_known else None
        if op is aten.ones_like.default and is_complex(node.args[0]) and self._stays_on_device():
            real = self._pair(node.args[0], dtype).real
            return Pair(*(real.call(aten.full_like.default, part) for part in (1, 0)))
        if op is aten.index.Tensor and any(map(_is_mask, node.all_input_nodes)):
            return None  # Each part would get a size of its own.
        is_mean = op.overloadpacket is aten.mean
        is_linear = (is_mean or op.overloadpacket in _LINEAR) and is_complex(node.args[0])
        if not is_linear and op.overloadpacket not in _ZEROS:
            return None
        parts = self._each_part(op, dtype)
        # ATen divides by the count as by a complex number, which spreads a NaN to both parts.
        return formulas.multiply(parts, self._pair(1, dtype)) if is_mean else parts

    def _pointwise(self, op: OpOverload) -> Pair | RealTerm:
        node, parameters = self._node, schema_of(op).arguments
        rest = [node.kwargs.get(p.name, p.default_value) for p in parameters[len(node.args) :]]
        dtype = example(node).dtype
        if dtype is torch.bool:
            dtype = common_dtype(*map_arg(node.args, example))
        return formulas.FORMULAS[op](*(self._pair(x, dtype.to_real()) for x in (*node.args, *rest)))

    def _converted(self) -> Pair | RealTerm | None:
        if not self._stays_on_device():
            return None
        source, dtype = arguments(self._node)[0], example(self._node).dtype
        if dtype.is_complex:
            return self._pair(source, dtype.to_real())
        real, imag = self._parts(source)
        return ~(real.equals(0) & imag.equals(0)) if dtype is torch.bool else real.to(dtype)

    def _stays_on_device(self) -> bool:
        node = self._node
        is_moved = example(node).device != example(node.args[0]).device
        return not (is_moved or node.kwargs.get("pin_memory"))

    def _each_part(
        self, op: Callable[..., object], dtype: torch.dtype | None = None, joins: bool = False
    ) -> Pair:
        """Call the op on real parts and then on imaginary ones, converted to `dtype` if given."""
        node = self._node
        pairs = {}
        for source in node.all_input_nodes:
            if source in self._known or is_complex(source):
                pairs[source] = self._parts(source) if dtype is None else self._pair(source, dtype)
            elif joins and dtype and isinstance(example(source), torch.Tensor):
                real = self._term(source).to(dtype)
                pairs[source] = Pair(real, real.call(aten.zeros_like.default))
        options = dict(node.kwargs)
        if is_operator(op) and any(p.name == "dtype" for p in schema_of(op).arguments):
            options["dtype"] = dtype

        def call(part: str) -> RealTerm:
            args = [
                *map_arg(node.args, lambda x: getattr(pairs[x], part).node() if x in pairs else x)
            ]
            if (at := _FILLS.get(op)) is not None and at < len(args):
                args[at] = getattr(args[at], part)
            return self._term(self._insert.call(op, *args, **options))

        return Pair(call("real"), call("imag"))

    def _pair(self, value: object, dtype: torch.dtype) -> Pair:
        """Take any tensor or number as a complex one with parts of this type."""
        if isinstance(value, complex):
            return Pair(self._number(value.real, dtype), self._number(value.imag, dtype))
        if not isinstance(value, Node) or not isinstance(example(value), torch.Tensor):
            real = self._number(value, dtype)
        elif is_complex(value):
            return Pair(*(part.to(dtype) for part in self._parts(value)))
        else:
            real = self._term(value).to(dtype)
        return Pair(real, real.constant(0))

    def _number(self, value: object, dtype: torch.dtype) -> RealTerm:
        if isinstance(value, int | float):
            return constant(value, self._insert, self._device).to(dtype)
        options = {"dtype": torch.float64, "device": self._device}
        return self._term(self._insert.call(aten.scalar_tensor.default, value, **options)).to(dtype)

    def _parts(self, node: Node) -> Pair:
        """Get a node's parts, from memory if no rule has computed them."""
        if parts := self._known.get(node) or self._loaded.get(node):
            return Pair(*map(self._term, parts))
        if not example(node).is_conj():
            real, imag = self._columns(self._insert.call(aten.view_as_real.default, node))
        else:
            conj = aten._conj.default
            stored = arguments(node)[0] if node.target is conj else self._insert.call(conj, node)
            real, imag = self._parts(stored)
            imag = -imag
        self._loaded[node] = real.node(), imag.node()
        return Pair(real, imag)

    def _columns(self, pairs: Node) -> Pair:
        return Pair(*(self._term(pairs).call(aten.select.int, -1, at) for at in range(2)))

    def _term(self, node: Node) -> RealTerm:
        return RealTerm(node, self._insert, self._device)

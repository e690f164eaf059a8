"""One node as its lowering sees it, and the decorator that files a lowering by name."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.fx import Node

from .._core.index import symbol
from ..ir.kernel import Index
from ..ir.layout import contiguous_strides
from ..ir.plan import Argument, Call, CallKind, Step, View, leaves
from ..ir.target import Target
from .calls import call_for
from .draft import Decline, Draft, RuntimeScalar, TensorOrScalar
from .images import CHANNELS_LAST, CONTIGUOUS, order_of, strides_in
from .loop import Loop

# Called as `lowering(op, *args, **kwargs)` with the node's arguments: a View for each tensor, an
# index for each integer, a RuntimeScalar for a float or bool known at run time. Returns the same
# kinds.
Lowering = Callable[..., Argument]
_Lowering = TypeVar("_Lowering", bound=Lowering)


class Family(dict[str, Lowering]):
    """Lowerings by name, and the decorator that adds one.

    A name is a packet (`add`) or an overload (`add.Tensor`), in ATen unless it says otherwise
    (`prims::iota`, `higher_order::cond`). Names need not exist in every torch.
    """

    def __call__(self, *names: str) -> Callable[[_Lowering], _Lowering]:
        def add(lowering: _Lowering) -> _Lowering:
            self.update({name if "::" in name else f"aten::{name}": lowering for name in names})
            return lowering

        return add


class Op:
    def __init__(self, draft: Draft, node: Node) -> None:
        self.draft = draft
        self.node = node
        self.target: Any = node.target
        self.example: Any = node.meta.get("val")
        self._outputs: dict[int | None, View] = {}
        self._open: Loop | None = None

    @cached_property
    def device(self) -> torch.device:
        """The device that its kernels run on."""
        examples = [self.example, *(source.meta.get("val") for source in self.node.all_input_nodes)]
        return next(x.device for x in leaves(examples) if isinstance(x, torch.Tensor))

    @property
    def runs_on(self) -> Target:
        return self.draft.targets(self.device)

    @property
    def has_several(self) -> bool:
        """Whether the result is a sequence."""
        return isinstance(self.example, list | tuple)

    def part(self, target: object, example: object) -> "Op":
        """Makes another op that computes a part of this one's result.

        Flush it when it is lowered.
        """
        self.flush()
        part = Op(self.draft, self.node)
        part.target, part.example = target, example
        return part

    def output(self, position: int | None = None) -> View:
        """Allocates the result, or one of several: as in eager, or channels-last."""
        if position not in self._outputs:
            example = self.example if position is None else self.example[position]
            is_turned = self.node in self.draft.layouts.channels_last
            self._outputs[position] = self.like(example, is_turned)
        return self._outputs[position]

    def like(self, example: torch.Tensor, is_turned: bool = False) -> View:
        """Allocates a tensor as traced. If `is_turned`, a contiguous image lies channels-last."""
        sizes = self.draft.sizes.indices(example.shape)
        strides = self.draft.sizes.indices(example.stride())
        if is_turned and order_of(example) == CONTIGUOUS:
            strides = strides_in(CHANNELS_LAST, sizes)
        return self.draft.temporary(example.dtype, example.device, sizes, strides)

    def temporary(self, sizes: Sequence[Index], dtype: torch.dtype) -> View:
        return self.draft.temporary(dtype, self.device, tuple(sizes), contiguous_strides(sizes))

    def loop(self, sizes: Sequence[Index] | None = None, inner: Collection[int] = ()) -> Loop:
        """Starts a kernel, by default over the result. It ends when the next step starts."""
        self.flush()
        self._open = Loop(self, self.output().sizes if sizes is None else sizes, inner)
        return self._open

    def copy(self, target: View, source: TensorOrScalar) -> View:
        """Broadcasts and converts a tensor or a number into `target`."""
        loop = self.loop(target.sizes)
        wide = source.dtype if isinstance(source, View) else target.dtype
        loop.store(target, loop.read(source, wide))
        return target

    def emit(self, step: Step) -> None:
        self.flush()
        self.draft.steps.append(step)

    def call(
        self,
        kind: CallKind,
        target: object,
        /,
        *args: Argument,
        **kwargs: Argument,
    ) -> Any:
        """Has a function compute the whole result."""
        self.flush()
        return call_for(self.draft, self.node, self.example, kind, target, args, kwargs)

    def item(self, tensor: View) -> Index | RuntimeScalar:
        """Makes a launch argument of a 0-d CPU tensor, ahead of the kernel being written."""
        if tensor.rank != 0 or tensor.device.type != "cpu":
            raise Decline
        name = self.draft.fresh_name("r")
        target = torch.ops.aten._local_scalar_dense.default
        self.draft.steps.append(Call(target, (tensor,), {}, name, "glue", str(target)))
        if tensor.dtype.is_floating_point or tensor.dtype is torch.bool:
            return RuntimeScalar(name)
        self.draft.sizes.hints[name] = 1
        return symbol(name)

    def abandon(self) -> None:
        """Forgets the kernel that is being written."""
        self._open = None

    def flush(self) -> None:
        if self._open is not None and (kernel := self._open.finish()) is not None:
            self.draft.steps.append(kernel)
        self._open = None

"""A kernel that is compared with the IR's interpreter, on the real data, at each launch."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ir.interpret import UndefinedBehaviour, run_kernel
from ..ir.kernel import WRITES, Kernel, signature
from ..runtime.program import CompiledKernel
from ..runtime.watching import KernelMismatch

# What two right implementations may differ by: relative, and absolute for values around 1.
_TOLERANCES = {
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 8e-3),
}
_NARROW_TOLERANCE = (0.25, 0.01)

Arguments = Sequence[Any]  # A kernel's tensors, then its numbers.


@dataclass(frozen=True)
class CheckedKernel(CompiledKernel):
    name: str
    kernel: Kernel
    compiled: CompiledKernel

    def load(self) -> Callable[..., None]:
        return functools.partial(self._launch, self.compiled.load())

    def _launch(self, launch: Callable[..., None], *args: torch.Tensor) -> None:
        dtypes = signature(self.kernel).buffers
        stored = {instr.attr.buffer for instr in self.kernel.accesses(WRITES)}
        written = {at: dtype for at, (name, dtype) in enumerate(dtypes.items()) if name in stored}
        with torch.no_grad():
            before = _with_copies(args, written)
            launch(*args)
            expected = self._interpret(_with_copies(before, written))
            shaken: list[Arguments] = []
            for at, dtype in written.items():
                got, want = _elements(args[at], dtype), _elements(expected[at], dtype)
                wrong = _differs(got, want)
                if wrong.any():
                    shaken = shaken or self._with_rounding_errors(before, list(dtypes.values()))
                    wrong &= ~_within(got, want, [_elements(other[at], dtype) for other in shaken])
                if wrong.any():
                    first = int(wrong.nonzero()[0])
                    raise self._mismatch(
                        f"{int(wrong.sum())} of {args[at].numel()} elements of a "
                        f"{dtype}{list(args[at].shape)} differ. The first, at offset {first}, "
                        f"is {got[first].item()} and should be {want[first].item()}"
                    )

    def _interpret(self, args: Arguments) -> Arguments:
        try:
            run_kernel(self.kernel, *args)
        except (UndefinedBehaviour, IndexError, RuntimeError, ValueError) as error:
            raise self._mismatch(f"only the interpreter raises {error!r}") from error
        return args

    def _with_rounding_errors(self, args: Arguments, dtypes: list[torch.dtype]) -> list[Arguments]:
        """Computes results for inputs that are off in their last bits, one way and then the other.

        Where these stray too, as in a sum that cancels, a difference says nothing of the kernel.
        """
        results: list[Arguments] = []
        for sign in (1, -1):
            generator = torch.Generator().manual_seed(0)
            copies = _with_copies(args, range(len(dtypes)))
            for tensor, dtype in zip(copies, dtypes):
                if dtype in _TOLERANCES:
                    values, limits = _elements(tensor, dtype), torch.finfo(dtype)
                    signs = (
                        torch.randint(2, values.shape, generator=generator, device="cpu") * 2 - 1
                    )
                    step = sign * limits.eps * (4 if dtype.itemsize > 2 else 1)
                    moved = values * (1 + step * signs.to(values.device, torch.float64))
                    values.copy_(torch.where(moved.abs() <= limits.max, moved, values))
            try:
                run_kernel(self.kernel, *copies)
            except (UndefinedBehaviour, IndexError, RuntimeError, ValueError):
                continue  # The moved inputs failed one of the kernel's checks.
            results.append(copies)
        return results

    def _mismatch(self, problem: str) -> KernelMismatch:
        return KernelMismatch(
            f"firesteel's kernel {self.name} disagrees with the IR interpreter: {problem}."
        )


def _with_copies(args: Arguments, positions: Iterable[int]) -> Arguments:
    """Copies the memory of these tensors. All that lay in it lie in the copy."""
    storages = [args[at].untyped_storage() for at in positions]
    copies = {storage.data_ptr(): storage.clone() for storage in storages}

    def moved(x: object) -> object:
        if not isinstance(x, Tensor) or (address := x.untyped_storage().data_ptr()) not in copies:
            return x
        return x.new_empty(0).set_(copies[address], x.storage_offset(), x.shape, x.stride())

    return [moved(x) for x in args]


def _elements(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Views a tensor's storage from its first element on, so that a write past its end shows."""
    memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    memory = memory[tensor.storage_offset() * tensor.itemsize :]
    return memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)


def _differs(got: Tensor, want: Tensor) -> Tensor:
    if got.dtype is torch.bool:
        got, want = got.view(torch.uint8), want.view(torch.uint8)
    if not got.dtype.is_floating_point or not len(got):
        return got != want
    relative, absolute = _TOLERANCES.get(got.dtype, _NARROW_TOLERANCE)
    got, want = got.double(), want.double()
    scale = min(want.nan_to_num(0, 0, 0).abs().max().item(), 1)
    return ~torch.isclose(got, want, relative, absolute * scale, equal_nan=True)


def _within(got: Tensor, want: Tensor, others: list[Tensor]) -> Tensor:
    """Marks where `got` is about as near to `want` as the others are."""
    if not others:
        return torch.zeros_like(got, dtype=torch.bool)
    if not got.dtype.is_floating_point:
        return torch.stack([got == other for other in others]).any(0)
    got, want = got.double(), want.double()
    spread = torch.stack([(other.double() - want).abs() for other in others]).amax(0)
    spread = spread.nan_to_num(0, 0, 0)
    return (got - want).abs() <= 4 * (spread + spread.median())

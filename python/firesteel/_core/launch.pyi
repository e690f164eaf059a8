from collections import abc
from contextlib import AbstractContextManager
from typing import Any, Self, final

__all__ = ["GpuLaunch", "Launch", "MemoryCheck", "Runner", "matmul_address"]

def matmul_address(instruction_set: str) -> int | None:
    """Where the built-in matmul for an instruction set starts, if this CPU can run one."""

@final
class GpuLaunch:
    """Takes the number of programs, then the kernel's pointers and integers, then its floats."""

    def __new__(
        cls,
        driver: abc.Sequence[int],
        handles: tuple[int, int],
        shape: tuple[int, int],
        arity: tuple[int, int, int],
        current_stream: abc.Callable[[], int],
        error: abc.Callable[[int], Exception],
    ) -> Self: ...
    def __call__(self, programs: int, /, *args: float) -> None: ...

@final
class Launch:
    """Calls machine code with the data pointers of tensors, then integers, then floats."""

    def __new__(
        cls,
        code: bytes,
        arity: tuple[int, int, int],
        parts: int | None,
        failures: abc.Sequence[tuple[type[BaseException], str]],
        pool: abc.Sequence[int] | None,
        direct: tuple[int, int, abc.Sequence[type]] | None = None,
    ) -> Self: ...
    def __call__(self, *args: object) -> None: ...

@final
class MemoryCheck:
    """Calls `examine` with each argument that it cannot itself show to lie within its storage."""

    def __new__(
        cls,
        functions: abc.Sequence[int],
        offset: int,
        plain: abc.Sequence[type],
        examine: abc.Callable[[Any], None],
    ) -> Self: ...
    def __call__(self, *tensors: object) -> None: ...

@final
class Runner:
    """Runs a program on a list of its inputs, which it empties so that they die early."""

    def __new__(
        cls,
        inputs: abc.Sequence[str],
        steps: abc.Sequence[tuple[object, ...]],
        outputs: tuple[object, ...],
        constants: dict[str, object],
        limits: tuple[int, int],
        scratch: abc.Callable[[int], object],
        direct: tuple[int, int, abc.Sequence[type]] | None,
    ) -> Self: ...
    def __call__(
        self,
        args: list[Any],
        around: abc.Callable[[int], AbstractContextManager[object]] | None = None,
        /,
    ) -> tuple[Any, ...]:
        """With `around`, each marked step runs alone, in the context that it makes of the mark."""

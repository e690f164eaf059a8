from collections import abc
from typing import Any, Self, final

__all__ = ["ARENA_BYTES", "GpuLaunch", "Launch", "MemoryCheck", "Sequence", "matmul_address"]

def matmul_address(instruction_set: str) -> int | None:
    """Where the built-in matmul for an instruction set starts, if this CPU can run one."""

ARENA_BYTES: int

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
        pool: tuple[int, int, int, int] | None,
        direct: tuple[int, int, abc.Sequence[type]] | None = None,
    ) -> Self: ...
    def __call__(self, *args: Any) -> None: ...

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
    def __call__(self, *tensors: Any) -> None: ...

@final
class Sequence:
    """Runs launches in order, up to the first that fails. It takes arguments as a launch does."""

    def __new__(
        cls,
        arity: tuple[int, int, int],
        steps: abc.Sequence[tuple[Launch, abc.Sequence[tuple[int | None, int]]]],
    ) -> Self: ...
    def __call__(self, *args: Any) -> None: ...
    def step(self, number: int, arena: Any, /, *args: Any) -> None: ...

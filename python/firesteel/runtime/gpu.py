"""A Triton kernel as picklable data, and its launch: on a GPU, or in Triton's interpreter."""

import builtins
import functools
import os
import pickle
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import cache
from .._compat.gpu.triton_compiler import Binary, TritonSource, compile_source
from ..cache.key import Keyed, disk_key
from ..cache.misses import log_miss
from ..errors import CompileError
from . import cuda_driver
from .program import CompiledKernel

# Takes the number of programs, then the arguments, with addresses for tensors.
Run = Callable[..., None]


class Variant(NamedTuple):
    """One way to run a kernel. The two expressions are Python over the kernel's parameters."""

    condition: str
    programs: str
    source: TritonSource
    binary: Binary | None = None  # Without one, it is compiled if a launch ever needs it.


@dataclass(frozen=True)
class TritonKernel(CompiledKernel):
    tensors: tuple[str, ...]
    numbers: tuple[str, ...]
    variants: tuple[Variant, ...]  # The first whose condition holds runs. The last always can.

    @abstractmethod
    def prepare(self, variant: Variant) -> Run: ...

    def load(self) -> Callable[..., None]:
        parameters = ", ".join(self.tensors + self.numbers)
        lines = [f"{name} = {name}.data_ptr()" for name in self.tensors]
        for at, variant in enumerate(self.variants):
            lines += [
                f"if {variant.condition}:",
                f"    if (programs := {variant.programs}) > 0: run{at}(programs, {parameters})",
                "    return",
            ]
        scope: dict[str, Any] = {}

        def first_run(at: int, *args: float) -> None:
            run = scope[f"run{at}"] = self.prepare(self.variants[at])
            run(*args)

        scope |= {f"run{at}": functools.partial(first_run, at) for at in range(len(self.variants))}
        text = f"def launch({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
        exec(compile(text, "<firesteel launch>", "exec"), scope)
        return scope["launch"]


@dataclass(frozen=True)
class CudaKernel(TritonKernel):
    device_index: int
    capability: int

    def prepare(self, variant: Variant) -> Run:
        binary = variant.binary or _late_binary(variant.source, self.capability)
        return cuda_driver.driver().launcher(binary, variant.source.types, self.device_index)


def _late_binary(source: TritonSource, capability: int) -> Binary:
    """Compiles a variant that a launch turns out to need, unless an earlier process has."""
    key = disk_key(Keyed.GPU_BINARY, repr((source, capability)).encode(), ["cuda"])
    if key is None:
        return compile_source(source, capability)
    store = cache.open_store()
    for payload in store.read(key.name):
        return pickle.loads(payload)
    log_miss("kernel", key)
    binary = compile_source(source, capability)
    store.write(key.name, pickle.dumps(binary), key.label)
    return binary


@dataclass(frozen=True)
class InterpretedKernel(TritonKernel):
    asserts: tuple[str, ...]  # In order, each as "SomeError: message".

    def prepare(self, variant: Variant) -> Run:
        require_interpreter()
        from .._compat.gpu.triton_interpreter import interpret

        interpreted = interpret(variant.source)

        def run(*args: float) -> None:
            if failed := interpreted(*args):
                error, _, message = min(failed, key=self.asserts.index).partition(": ")
                raise getattr(builtins, error)(message)

        return run


def require_interpreter() -> None:
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise CompileError(
            "firesteel's triton target runs CPU tensors only in Triton's interpreter, which is "
            "slow and meant for testing. Set TRITON_INTERPRET=1, or leave `target` at 'auto'."
        )

"""`firesteel.load`: from a saved file to something to call."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import runtime
from .._compat.machine import runnable_instruction_sets, using_instruction_set
from .._compat.runtime import without_autocast
from .._compat.tensors.examples import may_overlap, storage_of
from ..runtime import Program
from ..runtime.expressions import Apply, Expression, value_of, variables_of
from ..runtime.program import OperatorName
from ..runtime.replay import Boxed
from ..runtime.tensors import conform, require_memory
from .binding import Binding
from .container import BadFile, MappedFile, PathLike
from .contents import CONTENTS, Build, Contents, StoredWeight, TensorInput, Varying, WeightNumber
from .encoding import decode
from .gpu import GpuKernel
from .packings import PACKINGS
from .structure import places

_MOST_REMEMBERED_SIZES = 4096


def load(path: PathLike) -> "SavedModel":
    """Opens a file that `firesteel.save` wrote. Call the result as the model was called.

    The file holds machine code: load only what you would run as a program.
    """
    with reading(path):
        return SavedModel(path)


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Names the file in what is found wrong with it."""
    try:
        yield
    except BadFile as error:
        raise ValueError(f"firesteel cannot load {os.fspath(path)!r}: {error}.") from None


def read_contents(file: MappedFile) -> Contents:
    contents = decode(file.blob(CONTENTS), Contents)
    interface, named = contents.interface, set()
    for _, leaf in places(interface.arguments, ""):
        rules = leaf.sizes if isinstance(leaf, TensorInput) else (leaf,)
        named |= {rule.name for rule in rules if isinstance(rule, Varying)}
    conditions = [x for build in contents.builds for case in build.cases for x in case.conditions]
    is_known = all(variables_of(condition) <= named for condition in conditions)
    if not is_known or named != {allowed.name for allowed in interface.ranges}:
        raise BadFile("it is malformed: a size has no value or no range")
    return contents


class SavedModel:
    """A loaded model. Any number of threads may call it."""

    def __init__(self, path: PathLike) -> None:
        self._path = path
        self._file = MappedFile(path)
        self._contents = read_contents(self._file)
        self._build = _build_for_this_machine(self._contents.builds, path)
        self._gpu = 0 if self._build.gpu_capability is None else torch.cuda.current_device()
        self._blobs: dict[tuple[str, str], Tensor] = {}
        self._weights: dict[int, Tensor] = {}
        self._programs: dict[int, Boxed] = {}
        self._cases: dict[tuple[int, ...], int] = {}
        self._loading = threading.Lock()
        self._turn = threading.RLock() if self._contents.has_state else nullcontext()
        self._program(0)

    def __repr__(self) -> str:
        names = ", ".join(self._contents.interface.arguments)
        return f"<firesteel model ({names}) from {os.fspath(self._path)!r}>"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A loaded model cannot be pickled or copied. Call firesteel.load again.")

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        contents = self._contents
        binding = Binding(contents.interface, self._gpu, contents.reads_key_order)
        binding.bind(args, kwargs)
        sizes = tuple([binding.sizes[allowed.name] for allowed in contents.interface.ranges])
        if (number := self._cases.get(sizes)) is None:
            if len(self._cases) >= _MOST_REMEMBERED_SIZES:
                self._cases.clear()
            number = self._cases[sizes] = self._case_for(binding.sizes)
        run, written = self._program(number), self._build.cases[number].written
        given = [tensor for _, tensor, _ in binding.tensors]
        require_memory(*given)
        for at in written:
            _require_apart(binding, at)
        with self._turn, torch.no_grad(), without_autocast():
            laid = [_laid_out(*entry) for entry in binding.tensors]
            (result,) = run([*laid, *sizes])
            for at in written:
                if laid[at] is not given[at]:
                    given[at].copy_(laid[at])
                torch.autograd.graph.increment_version(given[at])
        return result

    def _case_for(self, sizes: Mapping[str, int]) -> int:
        unmet = [first_unmet(case.conditions, sizes) for case in self._build.cases]
        if None in unmet:
            return unmet.index(None)
        found = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(
            f"The sizes {found} are outside the saved range: the model's code holds only if "
            f"{format_condition(unmet[0])}."
        )

    def _program(self, number: int) -> Boxed:
        if number not in self._programs:
            with self._loading, reading(self._path), torch.inference_mode(False), torch.no_grad():
                if number not in self._programs:
                    self._programs[number] = self._loaded(self._build.cases[number].program)
        return self._programs[number]

    def _loaded(self, blob: str) -> Boxed:
        program = self._resolved(decode(self._file.blob(blob), Program, self._gpu))
        try:
            with using_instruction_set(self._build.instruction_set):
                return runtime.load(program, is_frozen=True)
        except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
            raise BadFile(f"its program cannot run here: {error}") from None

    def _resolved(self, constant: Any) -> Any:
        """Puts what this process has in the place of what the file names."""
        match constant:
            case Program():
                resolved = {name: self._resolved(x) for name, x in constant.constants.items()}
                return replace(constant, constants=resolved)
            case WeightNumber(number):
                return self._weight(number)
            case GpuKernel():
                return constant.on(self._gpu, self._build.gpu_capability or 0)
            case OperatorName(path):
                try:
                    return constant.load()
                except (AttributeError, RuntimeError):
                    raise BadFile(
                        f"it calls the operator {'.'.join(path)}, which is not registered. "
                        "Import the library that defines it first"
                    ) from None
        return constant

    def _weight(self, number: int) -> Tensor:
        if number not in self._weights:
            try:
                self._weights[number] = self._made(number)
            except (
                RuntimeError,
                TypeError,
                IndexError,
                AttributeError,
                ZeroDivisionError,
            ) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise BadFile(f"its weight {number} cannot be made: {error}") from None
        return self._weights[number]

    def _made(self, number: int) -> Tensor:
        weight = self._contents.weights[number]
        if not isinstance(weight, StoredWeight):
            if weight.source >= number:
                raise BadFile("it is malformed: a weight is made from a later one")
            source = self._weights.get(weight.source)
            source = self._made(weight.source) if source is None else source
            return PACKINGS[weight.packing](source, *weight.settings)
        if (key := (weight.blob, weight.device_type)) not in self._blobs:
            mapped = torch.frombuffer(self._file.blob(weight.blob), dtype=torch.uint8)
            is_mapped = weight.device_type == "cpu"
            self._blobs[key] = mapped if is_mapped else mapped.cuda(self._gpu)
        elements = self._blobs[key].view(weight.dtype)
        return elements.as_strided(weight.sizes, weight.strides, weight.offset)


def _build_for_this_machine(builds: Sequence[Build], path: PathLike) -> Build:
    runnable, has_gpu = runnable_instruction_sets(), False
    found = runnable[0]
    if any(build.gpu_capability is not None for build in builds):
        has_gpu = torch.cuda.is_available()
        major, minor = torch.cuda.get_device_capability() if has_gpu else (0, 0)
        found += f" with an sm_{major}{minor} GPU" if has_gpu else " with no GPU"
    for name in runnable:
        for build in builds:
            wanted = build.gpu_capability
            fits_gpu = wanted is None or (has_gpu and wanted == 10 * major + minor)
            if build.instruction_set == name and fits_gpu:
                return build
    raise RuntimeError(
        f"firesteel cannot load {os.fspath(path)!r}: it holds code for "
        f"{', '.join(map(describe_build, builds))}, and this machine is {found}. "
        "Save the model again for this kind of machine."
    )


def describe_build(build: Build) -> str:
    gpu = "" if build.gpu_capability is None else f" with an sm_{build.gpu_capability} GPU"
    return build.instruction_set + gpu


def first_unmet(conditions: Sequence[Expression], sizes: Mapping[str, int]) -> Expression | None:
    for condition in conditions:
        try:
            if not value_of(condition, sizes):
                return condition
        except (ArithmeticError, ValueError):
            return condition
    return None


_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SIGNS |= {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}


def format_condition(condition: Expression | None, is_inner: bool = False) -> str:
    if isinstance(condition, Apply) and condition.function in _SIGNS:
        operands = [format_condition(operand, True) for operand in condition.operands]
        text = f" {_SIGNS[condition.function]} ".join(operands)
        return f"({text})" if is_inner else text
    return str(condition)


def _laid_out(place: str, tensor: Tensor, saved: TensorInput) -> Tensor:
    shape = tuple(tensor.shape)
    return conform(tensor.resolve_conj(), shape, saved.strides_for(shape), saved.dtype, place)


def _require_apart(binding: Binding, written: int) -> None:
    place, tensor, _ = binding.tensors[written]
    for at, (other_place, other, _) in enumerate(binding.tensors):
        shares = at != written and storage_of(other) == storage_of(tensor)
        if shares and may_overlap([tensor, other]):
            raise ValueError(
                f"The model updates {place} in place, so it cannot share memory with {other_place}."
            )

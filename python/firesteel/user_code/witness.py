"""Describing what a trace saw in words that mean the same in every process."""

import builtins
import dataclasses
import enum
import functools
import hashlib
import logging
import os
import sys
import sysconfig
import types
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import torch

from .._compat.ops.definitions import is_defined_by_code
from .._compat.ops.registrations import is_in_torch
from .code_hash import CLASS_PLUMBING, code_hash

# Past this many objects, a value holds too much to be compared quickly.
MAX_OBJECTS = 200_000
_MAX_DEPTH = 6

_BY_REPR = frozenset(
    {type(None), type(...), type(NotImplemented), bool, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size}
)
_BUILT_IN = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.MethodWrapperType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
_CODE_LIKE = (type, types.FunctionType, types.MethodType, types.ModuleType, types.CodeType)
_SEQUENCES = (tuple, list)
_PYTHON = sysconfig.get_paths()["stdlib"] + os.sep
_FIRESTEEL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_IS_HEAP_TYPE = 1 << 9


class Undescribable(Exception):
    """No description would tell this from whatever another process has in its place."""


def is_pinned(code: types.CodeType) -> bool:
    """Whether the versions of Python, torch and firesteel say what this code is."""
    file = code.co_filename
    is_pythons = file.startswith((_PYTHON, "<frozen ")) and "-packages" + os.sep not in file
    return is_pythons or is_in_torch(file) or file.startswith(_FIRESTEEL)


def is_immutable(value: object) -> bool:
    """Whether nothing but accident decides if an equal value is the very same object."""
    return type(value) in _BY_REPR or type(value) in (int, tuple, frozenset, slice)


class Witness:
    """Describes objects as they are at one moment. A trace reads their attributes one by one."""

    def __init__(self) -> None:
        # The `id` of each code object that a description covers, with its digest.
        self.codes: dict[int, tuple[str, types.CodeType]] = {}
        self._classes: dict[type, str] = {}
        self._modules: dict[int, tuple[str, object]] = {}
        self._versions: dict[str, str] = {}
        self._budget = MAX_OBJECTS

    def kind(self, value: object) -> str:
        """Describe all of a function or a class, and of anything else only its class."""
        if isinstance(value, (*_CODE_LIKE, *_BUILT_IN, enum.Enum)) or is_defined_by_code(value):
            return self.whole(value)
        return self.of_class(type(value))

    def whole(self, value: object) -> str:
        """Describe a value that a trace took for a constant."""
        if isinstance(value, type):
            return self.of_class(value)
        return self._text(value, 0, is_strict=True)

    def member(self, value: object) -> str:
        """Describe a value as far as it is a constant. Other objects count by their class."""
        return self._text(value, 0, is_strict=False)

    def of_class(self, cls: type) -> str:
        """Describe a class by its name and by all that it and its bases hold."""
        if cls not in self._classes:
            if (
                cls.__flags__ & _IS_HEAP_TYPE == 0
                or _top(cls.__module__) in sys.stdlib_module_names
            ):
                self._classes[cls] = self._name(cls)
            else:
                parts = [*map(self.of_class, cls.__bases__), self._members(cls)]
                self._classes[cls] = f"{self._name(cls)} #{digest(parts)}"
        return self._classes[cls]

    def of_code(self, code: types.CodeType) -> str:
        """Hash code with its lines, which the profiler shows, and without its name."""
        if id(code) not in self.codes:
            constants = [self._text(x, 0, is_strict=False) for x in code.co_consts]
            counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
            names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
            place = code.co_filename, code.co_firstlineno, code.co_linetable
            parts = code.co_code, code.co_exceptiontable, code.co_flags, counts, names, place
            self.codes[id(code)] = digest([*constants, *parts]), code
        return self.codes[id(code)][0]

    def of_globals(self, names: dict[str, object]) -> str:
        """Name a module, with the builtins that it hides. No guard says that one is not hidden."""
        if id(names) not in self._modules:
            hidden = sorted(name for name in vars(builtins) if name in names and name[0] != "_")
            text = self._library(str(names.get("__name__"))) + (
                f" hiding {hidden}" if hidden else ""
            )
            self._modules[id(names)] = text, names
        return self._modules[id(names)][0]

    def _members(self, cls: type) -> object:
        if cls in (torch.Tensor, torch.nn.Parameter):
            return None  # Every key has what is patched into these.
        members = [pair for pair in list(vars(cls).items()) if pair[0] not in CLASS_PLUMBING]
        described = sorted([(str(name), self.member(value)) for name, value in members])
        # AOTAutograd runs a tensor subclass's code, and no guard says what that reads.
        return described, _hashed(cls) if issubclass(cls, torch.Tensor) else None

    def _name(self, named: Any) -> str:
        module = getattr(named, "__module__", None)
        return f"{self._library(module if isinstance(module, str) else '')}.{named.__qualname__}"

    def _library(self, module: str) -> str:
        """Name a module together with its package's version."""
        if (top := _top(module)) not in self._versions:
            version = getattr(sys.modules.get(top), "__version__", "")
            self._versions[top] = f"({version})" if version and isinstance(version, str) else ""
        return module + self._versions[top]

    def _text(self, value: Any, depth: int, is_strict: bool) -> str:
        kind = type(value)
        if kind in _BY_REPR:
            return repr(value)
        if kind is int:
            return repr(value) if value.bit_length() < 128 else hex(value)
        self._budget -= 1
        if self._budget < 0 or (depth > _MAX_DEPTH and is_strict):
            raise Undescribable(f"a {kind.__name__} holds too much to be compared")
        if kind is types.CodeType:
            return self.of_code(value)
        if isinstance(value, type):
            return self._name(value)
        if isinstance(value, types.ModuleType):
            return f"module {self._library(value.__name__)}"
        if is_defined_by_code(value):
            return (
                _hashed(value) if is_strict else code_hash(value, names_ops=True) or kind.__name__
            )
        name = self.of_class(kind) if is_strict else self._name(kind)
        if depth > _MAX_DEPTH:
            return name

        def listed(parts: Iterable[object], is_strict: bool = is_strict) -> list[str]:
            return [self._text(part, depth + 1, is_strict) for part in parts]

        if kind is types.FunctionType:
            return f"{self._function(value)}{listed(_held_by(value), is_strict=False)}"
        if isinstance(value, _BUILT_IN):
            owners = [getattr(value, field, None) for field in ("__self__", "__objclass__")]
            kinds = [x if isinstance(x, type | types.ModuleType) else type(x) for x in owners]
            return f"{value.__name__} of {listed(kinds)}"
        if isinstance(value, set | frozenset):
            return f"{name}{sorted(listed(value))}"
        if (parts := _parts(value)) is not None:
            return f"{name}{listed(parts)}"
        if (
            not is_strict
            or kind is object
            or isinstance(value, torch.Tensor)
            or kind.__dictoffset__
        ):
            return name
        if " at 0x" in (text := repr(value)):
            raise Undescribable(f"a {kind.__name__} has no name")
        return f"{name} {text}"

    def _function(self, function: types.FunctionType) -> str:
        # Not `__module__` or `__qualname__`, which a decorator copies from what it wraps.
        code = function.__code__
        name = f"{self.of_globals(function.__globals__)}.{code.co_qualname}"
        return f"{name}:{code.co_firstlineno if is_pinned(code) else self.of_code(code)}"


def _held_by(function: types.FunctionType) -> list[object]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    return [function.__defaults__, function.__kwdefaults__, *cells]


def _parts(value: Any) -> Iterable[object] | None:
    """List what a composite value is made of. None for an object that is more than its parts."""
    if isinstance(value, enum.Enum):
        return value.name, value.value
    if isinstance(value, _SEQUENCES):
        return value
    if type(value) is slice:
        return value.start, value.stop, value.step
    if isinstance(value, dict):
        return [part for pair in dict.items(value) for part in pair]
    for base in (str, int, float):
        if isinstance(value, base):
            return (base.__repr__(value),)
    if isinstance(value, types.MethodType):
        return value.__func__, type(value.__self__)
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property | functools.partialmethod):
        return (value.func,)
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
        return (value.__wrapped__,)
    if isinstance(value, logging.Logger | ContextVar):
        return (value.name,)
    if dataclasses.is_dataclass(type(value)) and not hasattr(type(value), "__getattr__"):
        own = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
        fields = dataclasses.fields(value)
        return [own[x.name] if x.name in own else getattr(value, x.name, None) for x in fields]
    return None


def _hashed(value: object) -> str:
    if (found := code_hash(value, names_ops=True)) is None:
        raise Undescribable(f"the code of {value!r} cannot be hashed")
    return found


def _top(module: object) -> str:
    return str(module).partition(".")[0]


def digest(parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()

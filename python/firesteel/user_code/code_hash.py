"""A hash of a user's function and of all that it refers to, the same in every process."""

import copyreg
import ctypes
import dis
import functools
import hashlib
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._compat.ops import definitions
from .._compat.ops.registrations import is_from_torch_ops, is_shipped
from . import extensions

# Past this many objects, a function refers to too much to be told apart quickly.
MAX_OBJECTS = 20_000
MAX_TENSOR_BYTES = 1 << 24

_LITERALS = (type(None), type(...), bool, int, float, complex, str, bytes)
_NAMED = (torch.dtype, torch.device, torch.layout, torch.memory_format)
# What Python keeps in a class for its own use.
CLASS_PLUMBING = {
    *("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__"),
    *(
        "__doc__",
        "__annotations_cache__",
        "___needs_generation_tag_patch",
        "___needs_mutation_patch",
    ),
}
# Through these, code learns of things that no key holds: the environment, files, time and chance.
_OUTWARD_MODULES = {
    *("os", "posix", "posixpath", "genericpath", "io", "_io", "pathlib", "glob", "shutil", "mmap"),
    *("tempfile", "fileinput", "linecache", "configparser", "shelve", "dbm", "sqlite3", "codecs"),
    *("gzip", "bz2", "lzma", "zipfile", "tarfile", "importlib", "pkgutil", "runpy", "subprocess"),
    *("socket", "urllib", "http", "platform", "getpass", "argparse", "time", "datetime"),
    *("random", "_random", "secrets", "uuid"),
}
_OUTWARD_BUILTINS = {"open", "input", "eval", "exec", "globals", "__import__"}
# How libraries name the functions that read a file.
_READS_A_FILE = re.compile(
    r"(safe_)?(load|open)(txt|_file)?|read_\w+|from_?(file|pretrained)|genfromtxt|memmap"
)


class _Opaque(Exception):
    """The object has state that cannot be read, or too much of it."""


def code_hash(root: object, names_ops: bool = False) -> str | None:
    """Hash code, defaults, closures, globals and objects' state. None if some cannot be read.

    Installed libraries count by name and version. File names and line numbers do not count.
    With `names_ops`, a custom op counts by what tracing runs of it, which leaves out its kernels.
    """
    try:
        return _digest(root, iter(range(MAX_OBJECTS)), names_ops).hex()
    except (_Opaque, RecursionError):
        return None


def _digest(root: object, budget: Iterator[int], names_ops: bool) -> bytes:
    digest = hashlib.sha256()
    # Holding each object keeps its id from passing to another.
    seen: dict[int, tuple[int, object]] = {}
    pending: list[Any] = [root]
    while pending:
        item = pending.pop()
        if next(budget, None) is None:
            raise _Opaque
        parts: list[object] = []
        if type(item) in _LITERALS or isinstance(item, _NAMED):
            label = item if isinstance(item, bytes) else repr(item).encode()
        elif id(item) in seen:
            label = b"again %d" % seen[id(item)][0]
        elif type(item) in (set, frozenset):  # their order differs between processes
            label = b"".join(sorted(_digest(member, budget, names_ops) for member in item))
        else:
            if type(item) is not tuple:  # whether equal tuples are one object is an accident
                seen[id(item)] = len(seen), item
            is_defined = names_ops and definitions.is_defined_by_code(item)
            label, parts = b"", list(_defining_parts(item) if is_defined else _parts(item))
        digest.update(f"{type(item).__name__} {len(label)} {len(parts)} ".encode() + label)
        pending += parts
    return digest.digest()


def _parts(item: Any) -> Iterable[object]:
    if type(item) in (tuple, list):
        return item
    if type(item) in (dict, types.MappingProxyType):
        return item.items()
    if isinstance(item, types.FunctionType):
        return _function_parts(item)
    if isinstance(item, types.CodeType):
        counts = item.co_argcount, item.co_posonlyargcount, item.co_kwonlyargcount, item.co_flags
        names = item.co_names, item.co_varnames, item.co_freevars
        return item.co_code, item.co_exceptiontable, item.co_consts, counts, names
    if isinstance(item, type):
        if library := _library(item.__module__):
            return library, item.__qualname__
        members = [pair for pair in vars(item).items() if pair[0] not in CLASS_PLUMBING]
        return item.__qualname__, item.__bases__, members
    if isinstance(item, types.ModuleType):
        if library := _library(item.__name__):
            return (library,)
        raise _Opaque
    return _object_parts(item)


def _defining_parts(item: object) -> Iterable[object]:
    if definitions.is_triton_kernel(item):
        return definitions.kernel_parts(item)
    operator = definitions.operator_of(item)
    path = tuple(str(operator).split("."))
    if is_shipped(*path[:2]):
        return (str(operator),)
    if (parts := definitions.traced_parts(operator)) is None:
        raise _Opaque
    return str(operator), *parts, extensions.lowerings_of(path)


def _object_parts(item: Any) -> Iterable[object]:
    if isinstance(item, types.MethodType):
        return item.__func__, item.__self__
    if isinstance(item, property):
        return item.fget, item.fset
    if isinstance(item, functools.cached_property):
        return (item.func,)
    if isinstance(item, (staticmethod, classmethod)) or hasattr(type(item), "cache_info"):
        return (item.__wrapped__,)
    if isinstance(item, torch.Tensor):
        return _tensor_parts(item)
    if is_from_torch_ops(item) or hasattr(type(item), "py_impl"):
        return (_operator_name(item),)
    try:
        reducer = copyreg.dispatch_table.get(type(item))
        reduced = reducer(item) if reducer else item.__reduce_ex__(4)
    except Exception:
        raise _Opaque from None
    if isinstance(reduced, str):  # a global of an extension module
        _refuse_file_readers([reduced])
        return _library(getattr(item, "__module__", None) or "builtins") or item.__module__, reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _tensor_parts(tensor: torch.Tensor) -> Iterable[object]:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or not tensor.is_cpu or tensor.untyped_storage().nbytes() > MAX_TENSOR_BYTES:
        raise _Opaque
    storage = tensor.untyped_storage()
    data = ctypes.string_at(storage.data_ptr(), storage.nbytes())
    layout = *tensor.shape, *tensor.stride(), tensor.storage_offset()
    return tensor.dtype, layout, tensor.is_conj(), tensor.is_neg(), data


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    # Not `__module__`, which a decorator copies from the function that it wraps.
    library = _library(function.__globals__.get("__name__", ""))
    yield library, function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
    if library:
        _refuse_file_readers([function.__name__])
    else:
        yield [_library_member(*path) for path in _attribute_paths(function)]
    names: dict[str, None] = {}
    reads: dict[str, object] = {}
    for step in _instructions(function.__code__):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not library:
            if step.argval in _OUTWARD_BUILTINS and step.argval not in function.__globals__:
                raise _Opaque
            reads[step.argval] = function.__globals__.get(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names[step.argval] = None
        elif step.opname == "IMPORT_NAME" and not library and not _library(step.argval):
            raise _Opaque
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    for value in *cells, *reads.values():
        yield _members_read(value, list(names), ())


def _members_read(value: object, names: list[str], enclosing: tuple[object, ...]) -> object:
    """Reduce a module of the user's own to the attributes that the function names."""
    if not isinstance(value, types.ModuleType) or _library(value.__name__):
        return value
    members = {name: vars(value)[name] for name in names if name in vars(value)}
    if not members:  # it is passed on whole
        raise _Opaque
    if value in enclosing:
        return value.__name__
    return {name: _members_read(x, names, (*enclosing, value)) for name, x in members.items()}


def _attribute_paths(function: types.FunctionType) -> list[tuple[object, list[str]]]:
    """List each `a.b.c` in its code that starts at a global, a closure's cell or an import."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    roots = {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}
    paths: list[tuple[object, list[str]]] = []
    names: list[str] = []
    module = imported = None
    for step in _instructions(function.__code__):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            module, imported = step.argval, sys.modules.get(step.argval.partition(".")[0])
        elif step.opname == "IMPORT_FROM":
            paths.append((sys.modules.get(module or ""), [step.argval]))
            imported = getattr(paths[-1][0], step.argval, None)
        elif step.opname != "EXTENDED_ARG":
            # Some instructions name two variables.
            variables = step.argval if type(step.argval) is tuple else (step.argval,)
            names = []
            if step.opname.startswith("STORE_") and imported is not None:
                roots[variables[0]], imported = imported, None
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                paths.append((function.__globals__.get(step.argval), names))
            elif "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
                paths.append((roots.get(variables[-1]), names))
    return paths


def _library_member(value: object, names: list[str]) -> object:
    """Find what a path into a library leads to, if the library's version does not say."""
    if isinstance(value, type) and _library(value.__module__):
        _refuse_file_readers(names)
    if not isinstance(value, types.ModuleType):
        return None
    is_users = not _library(value.__name__)
    for name in names:
        if isinstance(value, types.ModuleType):
            if _library(value.__name__):
                _refuse_file_readers(names)
            value = getattr(value, name, None)
    if isinstance(value, types.ModuleType):
        if value.__name__.startswith("torch.ops") and value.__name__ != "torch.ops.aten":
            raise _Opaque  # Any op may be taken from it.
        return None
    if isinstance(value, types.FunctionType):
        return None if is_users or _library(value.__globals__.get("__name__", "")) else value
    is_data = type(value) in (*_LITERALS, tuple, list, dict, set)
    return value if is_data or is_from_torch_ops(value) else None


def _refuse_file_readers(names: list[str]) -> None:
    if any(map(_READS_A_FILE.fullmatch, names)):
        raise _Opaque


def _operator_name(operator: object) -> str:
    """Name an op of torch's, and refuse a custom op, whose name does not pin its code."""
    namespace, *path = str(operator).split(".")
    if path and namespace != "higher_order" and not is_shipped(namespace, path[0]):
        raise _Opaque
    return str(operator)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _library(module: str) -> str | None:
    """Give the module's name and version, if that says what its code is."""
    top = module.partition(".")[0]
    if top in _OUTWARD_MODULES:
        raise _Opaque
    if top in sys.stdlib_module_names or top in ("torch", "firesteel"):
        return module  # their versions are in every cache key
    package = getattr(sys.modules.get(top), "__dict__", {})
    folders = (package.get("__file__") or "").split(os.sep)
    if "__version__" in package and not {"site-packages", "dist-packages"}.isdisjoint(folders):
        return f"{module} {package['__version__']}"
    return None

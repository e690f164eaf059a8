"""Only `_compat/` uses torch's private APIs.

ruff cannot check this: it takes ATen's operators and firesteel's own attributes for private too.
"""

import ast
import re
from pathlib import Path

import pytest

import firesteel

PACKAGE = Path(firesteel.__file__).parent
# Operators such as `aten._softmax` are what graphs are made of.
OPERATOR_OWNERS = re.compile(r"(aten|prims|torch\.ops)(\.\w+)*")
PYTHONS_OWN = {"_asdict", "_fields", "_getframe", "_make", "_replace"}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def declared_names(tree):
    """The attributes that a file gives to its own classes and objects."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name
            case ast.ClassDef(body=body):
                for statement in body:
                    match statement:
                        case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                            yield name
                        case ast.Assign([ast.Name(name)]):
                            yield name
            case ast.Call(ast.Attribute(_, "__setattr__"), [_, ast.Constant(name), _]):
                yield name


def private_uses(tree, allowed):
    """The line and the name of each private import from torch and each private attribute."""
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Import(aliases):
                paths = [alias.name.split(".") for alias in aliases]
                names = [name for path in paths if path[0] == "torch" for name in path]
            case ast.ImportFrom(str(module), aliases, 0) if module.split(".")[0] == "torch":
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Attribute(owner, name) if is_private(name) and name not in allowed:
                names = [] if OPERATOR_OWNERS.fullmatch(ast.unparse(owner)) else [name]
            case ast.Call(ast.Name(function), [_, ast.Constant(str(name)), *_]):
                names = [name] if function in BY_NAME and name not in allowed else []
            case ast.Subscript(ast.Call(ast.Name("vars")), ast.Constant(str(name))):
                names = [] if name in allowed else [name]
        yield from ((node.lineno, name) for name in names if is_private(name))


def test_no_other_folder_uses_a_private_api():
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    trees = {f: ast.parse((PACKAGE / f).read_bytes()) for f in files if f.parts[0] != "_compat"}
    allowed = {}
    for file, tree in trees.items():
        allowed.setdefault(file.parent, set(PYTHONS_OWN)).update(declared_names(tree))
    found = [
        f"{file}:{line} {name}"
        for file, tree in trees.items()
        for line, name in private_uses(tree, allowed[file.parent])
    ]
    assert found == []


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch._dynamo.utils", ["_dynamo"]),
        ("from torch.utils import _pytree", ["_pytree"]),
        ("from torch._ops import OpOverload", ["_ops"]),
        ("torch._C.DispatchKey, x._version", ["_C", "_version"]),
        ("getattr(x, '_base', None), vars(module)['_modules']", ["_base", "_modules"]),
        ("aten._softmax.default, torch.ops._c10d_functional, x.__class__", []),
        ("class Own:\n    def _merge(self, other): other._merge(self)", []),
    ],
)
def test_what_counts_as_private(source, names):
    tree = ast.parse(source)
    assert sorted(name for _, name in private_uses(tree, set(declared_names(tree)))) == names

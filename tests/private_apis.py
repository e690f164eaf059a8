"""Checks that only `_compat/` uses torch's private APIs. `make lint` runs it.

ruff cannot check this: it takes ATen's operators and firesteel's own attributes for private too.
"""

import ast
import re
import sys
from pathlib import Path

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


def offences(package):
    """A line for each private use outside the package's `_compat/`."""
    files = [f for f in sorted(package.rglob("*.py")) if package / "_compat" not in f.parents]
    trees = {file: ast.parse(file.read_bytes()) for file in files}
    allowed = {}
    for file, tree in trees.items():
        allowed.setdefault(file.parent, set(PYTHONS_OWN)).update(declared_names(tree))
    return [
        f"{file}:{line}: `{name}` is private, so its use belongs in _compat/"
        for file, tree in trees.items()
        for line, name in private_uses(tree, allowed[file.parent])
    ]


if __name__ == "__main__":
    sys.exit("\n".join(offences(Path(sys.argv[1]).resolve(strict=True))) or None)

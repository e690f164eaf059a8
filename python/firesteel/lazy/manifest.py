"""Reading and checking a manifest, the YAML file that says how each op is handled."""

import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import yaml

from .._compat.ops.operators import operator_name, schema_of
from .._compat.tensors.dispatch import OpOverload, has_shape_rule
from .errors import ManifestError
from .nodes import PRIMITIVES, holds_tensors

MAX_BYTES = 2**20
_MAX_DEPTH = 8
# The keys that an entry of each section may have.
_KEYS = {
    "generated": ("op", "optional", "shape"),
    "recorded": ("op", "optional", "shape", "function"),
    "handwritten": ("op", "optional", "function"),
    "primitives": (),
}
_NAME = re.compile(r"(?:(\w+)::)?(\w+)(?:\.(\w+))?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Entry:
    op: OpOverload
    section: str
    function: Callable[..., object] | None
    shape: Callable[..., object] | None
    # The file and line.
    place: str


def read_manifest(
    path: str | os.PathLike[str], known: Mapping[OpOverload, Entry]
) -> dict[OpOverload, Entry]:
    """Read a manifest's entries, none of which may be among the `known`."""
    reader = _Reader(Path(path), known)
    reader.read()
    if reader.problems:
        raise ManifestError("\n".join(reader.problems))
    return reader.entries


class _Reader:
    def __init__(self, path: Path, known: Mapping[OpOverload, Entry]) -> None:
        self._path, self._known = path, known
        self._primitives: set[str] = set()
        self.entries: dict[OpOverload, Entry] = {}
        self.problems: list[str] = []

    def read(self) -> None:
        root = self._parse()
        for section, entries in self._pairs(root, tuple(_KEYS)) if root else ():
            if isinstance(entries, yaml.SequenceNode):
                for entry in entries.value:
                    self._entry(section, entry)
            elif not _is_empty(entries):
                self._complain(entries, f"{section} must be a list, with `- ` before each op")

    def _parse(self) -> yaml.Node | None:
        with self._path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ManifestError(f"{self._path}: a manifest has at most {MAX_BYTES} bytes")
        try:
            depth = 0
            for event in yaml.parse(text, yaml.CSafeLoader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                    self._complain(event, "a manifest has no aliases and no deep nesting")
                    return None
            return yaml.compose(text, yaml.CSafeLoader)
        except yaml.YAMLError as error:
            reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
            raise ManifestError(f"{self._path}: not YAML in UTF-8 or UTF-16: {reason}") from None

    def _pairs(self, node: yaml.Node, keys: tuple[str, ...]) -> Iterator[tuple[str, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            if not _is_empty(node):
                self._complain(node, f"expected a mapping with keys among {', '.join(keys)}")
            return
        seen = set()
        for key, value in node.value:
            name = _text(key)
            if name not in keys:
                self._complain(key, f"unknown key {name!r}; the keys here are {', '.join(keys)}")
            elif name in seen:
                self._complain(key, f"the key {name!r} is repeated")
            else:
                seen.add(name)
                yield name, value

    def _entry(self, section: str, node: yaml.Node) -> None:
        if section == "primitives":
            if _text(node) not in PRIMITIVES.keys() - self._primitives:
                self._complain(node, f"{_text(node)!r} is repeated, or is not a primitive")
            self._primitives.add(_text(node))
            return
        is_bare = isinstance(node, yaml.ScalarNode)
        fields = {"op": node} if is_bare else dict(self._pairs(node, _KEYS[section]))
        if "op" not in fields:
            self._complain(node, "this entry names no op")
            return
        optional = _text(fields["optional"]).lower() if "optional" in fields else "false"
        if optional not in yaml.SafeLoader.bool_values:
            self._complain(fields["optional"], f"optional is true or false, not {optional!r}")
        function, shape = (self._function(fields.get(key)) for key in ("function", "shape"))
        names = (
            fields["op"].value if isinstance(fields["op"], yaml.SequenceNode) else [fields["op"]]
        )
        for name in names:
            op = self._op(name, yaml.SafeLoader.bool_values.get(optional, False))
            if op is None:
                continue
            if earlier := self.entries.get(op) or self._known.get(op):
                self._complain(name, f"{_text(name)} is already listed at {earlier.place}")
            elif problem := _problem(op, section, fields):
                self._complain(name, f"{_text(name)} {problem}")
            self.entries.setdefault(op, Entry(op, section, function, shape, self._place(name)))

    def _op(self, node: yaml.Node, optional: bool) -> OpOverload | None:
        parts = _NAME.fullmatch(_text(node))
        if parts is None:
            self._complain(node, f"{_text(node)!r} is not of the form namespace::op.overload")
            return None
        packet = getattr(getattr(torch.ops, parts[1] or "aten", None), parts[2], None)
        op = getattr(packet, parts[3] or "default", None)
        if isinstance(op, OpOverload):
            return op
        if not optional:
            overloads = ", ".join(getattr(packet, "overloads", list)())
            hint = f"its overloads are {overloads}" if overloads else "import what defines it first"
            self._complain(node, f"unknown op {_text(node)}; {hint}")
        return None

    def _function(self, node: yaml.Node | None) -> Callable[..., object] | None:
        if node is None:
            return None
        name = _text(node)
        try:
            found = pkgutil.resolve_name(name if ":" in name else f"{__package__}.recorders:{name}")
        except (ImportError, AttributeError, ValueError):
            found = None
        if not callable(found):
            self._complain(node, f"there is no function {name!r}; write it as module:function")
        return found

    def _place(self, node: yaml.Node | yaml.Event) -> str:
        assert node.start_mark is not None
        return f"{self._path}:{node.start_mark.line + 1}"

    def _complain(self, node: yaml.Node | yaml.Event, message: str) -> None:
        self.problems.append(f"{self._place(node)}: {message}")


def _problem(op: OpOverload, section: str, fields: Mapping[str, yaml.Node]) -> str | None:
    if section != "generated" and "function" not in fields:
        return f"is {section}, so it needs a function"
    if section == "handwritten":
        return None
    schema = schema_of(op)
    if schema.is_mutable:
        return "writes to an operand; list its functional form, or make it handwritten"
    if not any(holds_tensors(result.type) for result in schema.returns):
        return "returns no tensor; make it handwritten"
    if section == "generated" and torch.Tag.nondeterministic_seeded in op.tags:
        return "draws random numbers; make it handwritten"
    if "shape" not in fields and not has_shape_rule(op):
        return f"has no shape rule; register a fake kernel for {operator_name(op)} or give `shape`"
    return None


def _text(node: yaml.Node) -> str:
    return node.value.strip() if isinstance(node, yaml.ScalarNode) else f"<a {type(node).__name__}>"


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")

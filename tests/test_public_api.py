"""What users' programs rely on. A name or an argument may be added here, but never taken away."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import firesteel
from firesteel.options import Options

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_api.txt")


def outline(name, value):
    """A function's parameters, with their kinds and defaults but not their types."""
    if inspect.isclass(value):
        return name
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def public_api():
    for name in firesteel.__all__:
        value = getattr(firesteel, name)
        if callable(value):
            yield outline(name, value)
        else:
            yield from (outline(f"{name}.{part}", getattr(value, part)) for part in value.__all__)
    yield from (f"option {field.name}={field.default!r}" for field in dataclasses.fields(Options))
    yield from (f"stats {field.name}" for field in dataclasses.fields(firesteel.stats()))


def test_names_and_signatures_are_the_pinned_ones():
    assert list(public_api()) == PINNED.read_text().splitlines()


def examples():
    """The manual's Python blocks that start with an import are whole programs."""
    for page in sorted((ROOT / "docs").glob("*.md")):
        blocks = re.findall(r"^```python\n((?:import|from) .*?)^```", page.read_text(), re.M | re.S)
        yield from (pytest.param(code, id=f"{page.stem}-{at}") for at, code in enumerate(blocks))


@pytest.mark.parametrize("code", examples())
def test_an_example_in_the_manual_runs(code, monkeypatch):
    monkeypatch.setattr("firesteel.extensions._additions", {})
    exec(code, {"__name__": "__main__"})

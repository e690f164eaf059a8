"""What users' programs rely on. A name or an argument may be added here, but never taken away."""

import dataclasses
import inspect
from pathlib import Path

import firesteel
from firesteel.context.options import Options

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

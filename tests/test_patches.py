"""What firesteel changes in torch is listed, and is put back."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import firesteel
from firesteel._compat.dynamo import calls
from firesteel._compat.internals import TorchChanged, internal, signature_with
from firesteel._compat.patches import Duration, Patch
from firesteel.errors import CompileError

PACKAGE = Path(firesteel.__file__).parent


def model():
    return nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)])


def attributes():
    return {patch: patch.current() for patch in Patch if patch.duration is not Duration.PROCESS}


def test_every_patch_is_undone(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    before = attributes()
    firesteel.compile(model())(torch.randn(2, 4)).sum().backward()
    torch.compile(torch.sin, backend="firesteel", options={"target": "triton"})(torch.randn(3))
    assert attributes() == before


def test_every_patch_is_undone_after_an_error(monkeypatch):
    def fail(*_):
        raise CompileError("no way")

    before = attributes()
    monkeypatch.setattr("firesteel.pipeline.compile_graph", fail)
    with pytest.raises(Exception, match="no way"):
        firesteel.compile(model())(torch.randn(2, 4))
    assert attributes() == before


def test_each_row_is_used_and_nothing_is_patched_otherwise():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
    used = {name for text in sources.values() for name in re.findall(r"Patch\.([A-Z_]+)", text)}
    assert used == {patch.name for patch in Patch}
    patching = [path.name for path, text in sources.items() if "unittest" in text]
    assert patching == ["patches.py"]


def test_a_torch_that_has_moved_something_gives_a_clear_error(monkeypatch):
    monkeypatch.delattr(internal(Patch.FUNCTION_NAME.owner), Patch.FUNCTION_NAME.attribute)
    with pytest.raises(TorchChanged, match=r"symbolic_convert\.get_funcname, which torch 2\."):
        firesteel.compile(model())(torch.randn(2, 4))
    with pytest.raises(TorchChanged, match=r"torch\._dynamo\.gone"):
        internal("torch._dynamo.gone:name")
    with pytest.raises(TorchChanged, match="the parameter 'compiler_fn' of"):
        signature_with(calls.handling_calls, "compiler_fn")

"""Names, strings and paths from the user stay text, wherever they are written."""

import os
import runpy
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

import firesteel
from firesteel import lazy
from firesteel.cache import open_store
from firesteel.lazy.routing import router
from tests.reporting.test_report import Page
from tests.support import assert_same, compiled, observed

ODD = "a'b\"c''' \"\"\"\n\\n\t\r\x1b[1m\x7f\u2028 é名🔥 {0} %s # <b>[/x] $"
# A file's name need not be UTF-8.
ODD_FILE = ODD + os.fsdecode(b"\xff")

FRONT_ENDS = {"backend": compiled, "firesteel.compile": firesteel.compile}

heard = []


@torch.library.custom_op("fs_odd::tagged", mutates_args=())
def tagged(x: torch.Tensor, first: str, *, second: str = "") -> torch.Tensor:
    heard.append((first, second))
    return x + 1


tagged.register_fake(lambda x, first, *, second="": torch.empty_like(x))
tagged.register_autograd(lambda context, gradient: (gradient, None))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(ODD, nn.Linear(4, 4))
        self.register_buffer(f"{ODD}!", torch.randn(4))

    def forward(self, x, **named):
        y = getattr(self, ODD)(x) * getattr(self, f"{ODD}!") + named[ODD]
        torch._assert_async((y == y).all(), ODD)
        return tagged(y.tanh(), ODD, second=ODD[::-1])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict(OrderedDict((f"{ODD}{at}", Layer()) for at in range(3)))

    def forward(self, x, **named):
        for layer in self.layers.values():
            x = layer(x, **named)
        return {ODD: x}


def call(model, x):
    return model(x, **{ODD: x * 2})[ODD]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_module_names_keywords_and_strings(front_end):
    model, x = Model(), torch.randn(2, 4, requires_grad=True)
    ours = FRONT_ENDS[front_end](model)
    heard.clear()
    assert_same(observed(lambda x: call(ours, x), [x]), observed(lambda x: call(model, x), [x]))
    assert heard == [(ODD, ODD[::-1])] * 6
    assert firesteel.stats().graphs > 0
    with pytest.raises(RuntimeError) as raised:
        call(ours, x * torch.nan)
    assert ODD in str(raised.value)


def test_lazy_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(router, "entries", dict(router.entries))
    monkeypatch.setattr(router, "_routes", {})
    manifest = tmp_path / ODD_FILE.replace("/", "")
    manifest.write_text("generated: [fs_odd::tagged]")
    lazy.load_manifest(manifest)
    x = torch.randn(3)
    heard.clear()
    pending = tagged(lazy.to_lazy(x) * 2, ODD, second=ODD[::-1])
    assert heard == []
    torch.testing.assert_close(lazy.materialize(pending), x * 2 + 1)
    assert heard == [(ODD, ODD[::-1])]


def test_explain_gives_modules_their_own_names(tmp_path):
    model, x = Model(), torch.randn(2, 4)
    report = firesteel.explain(model, x, **{ODD: x})
    assert set(report.modules) == {name for name, _ in model.named_modules()}
    assert all(map(str.isprintable, str(report).split("\n")))
    page = Page(report, tmp_path)
    assert "é名🔥 {0} %s # <b>[/x]" in page.text


@pytest.fixture
def odd_folder(tmp_path):
    folder = tmp_path / ODD_FILE.replace("/", "")
    folder.mkdir()
    return folder


@pytest.fixture
def function(odd_folder):
    path = odd_folder / f"{odd_folder.name}.py"
    path.write_text(f"def größe(x):\n    return (x.sin(), {ODD!r})[0]\n", encoding="utf-8")
    return runpy.run_path(str(path))["größe"]


def test_the_cache_folder(function, odd_folder, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(odd_folder))
    x = torch.randn(3)
    for _ in "12":
        torch.compiler.reset()
        torch.testing.assert_close(compiled(function)(x), function(x))
    assert (firesteel.stats().cache_misses, firesteel.stats().cache_hits) == (1, 1)

    command = [sys.executable, "-m", "firesteel", "cache", "info"]
    strict = {**os.environ, "PYTHONIOENCODING": "utf-8:strict"}
    assert b"entries  2 " in subprocess.check_output(command, env=strict)


def test_the_dump_folder(function, odd_folder, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DUMP_DIR", str(odd_folder))
    x = torch.randn(3)
    torch.testing.assert_close(compiled(function)(x), function(x))
    (graph,) = odd_folder.glob("*/1-aten.py")
    assert "aten.sin" in graph.read_text(encoding="utf-8")


def test_a_dump_names_a_file_whose_name_is_not_utf8(tmp_path, monkeypatch):
    path = tmp_path / os.fsdecode(b"caf\xe9.py")
    path.write_text("def f(x):\n    return x.sin()\n")
    monkeypatch.setenv("FIRESTEEL_DUMP_DIR", str(tmp_path))
    compiled(runpy.run_path(str(path))["f"])(torch.ones(3))
    (graph,) = tmp_path.glob("*/1-aten.py")
    assert "caf\\udce9.py:2" in graph.read_text(encoding="utf-8")


def test_a_dump_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FIRESTEEL_DUMP_DIR", str(tmp_path / "file"))
    with pytest.raises(RuntimeError, match="Set FIRESTEEL_DUMP_DIR to a folder"):
        compiled(torch.sin)(torch.ones(3))


def test_a_tilde_that_names_no_user_is_part_of_the_name(monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", "~no such user")
    assert open_store().folder.name == "~no such user"


def test_explain_names_the_source_file(function, odd_folder):
    report = firesteel.explain(function, torch.randn(3))
    ((file, number, _),) = report.kernels[0].lines
    assert (file, number) == (function.__code__.co_filename, 2)
    assert "größe" in str(report)
    assert "größe" in Page(report, odd_folder).text

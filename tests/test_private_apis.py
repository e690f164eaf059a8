"""The check of `make lint` that keeps torch's private APIs in `_compat/`."""

import ast
import subprocess
import sys

import pytest

from tests import private_apis
from tests.private_apis import declared_names, private_uses


@pytest.mark.parametrize(("folder", "status"), [("_compat", 0), ("stage", 1)])
def test_it_fails_on_a_use_in_any_other_folder(tmp_path, folder, status):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "file.py").write_text("import torch\ntorch._C\n")
    command = [sys.executable, private_apis.__file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status
    assert ("file.py:2: `_C` is private" in done.stderr) is bool(status)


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

import codecs

import pytest
import torch

from firesteel import lazy
from firesteel.lazy import ManifestError, routing
from firesteel.lazy.layout import layout_of
from firesteel.lazy.manifest import MAX_BYTES, read_manifest
from firesteel.lazy.nodes import node_type

aten = torch.ops.aten


@torch.library.custom_op("lazy_test::scale", mutates_args=())
def scale(x: torch.Tensor, by: float) -> torch.Tensor:
    return x * by


@torch.library.custom_op("lazy_test::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def scale_shape(x, by):
    return torch.empty_like(x)


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(routing.router, "entries", dict(routing.router.entries))
    monkeypatch.setattr(routing.router, "_routes", {})

    def write(text):
        path = tmp_path / "ops.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_a_custom_op_is_recorded_once_it_is_listed(manifest):
    x = lazy.to_lazy(torch.ones(2))
    assert scale(x, 2.0).tolist() == [2, 2]
    lazy.load_manifest(
        manifest(f"generated:\n- op: lazy_test::scale\n  shape: {__name__}:scale_shape")
    )
    assert scale(x, 3.0).tolist() == [3, 3]
    counts = lazy.metrics()
    assert counts.fallbacks == counts.recorded == {"lazy_test.scale.default": 1}


def test_every_problem_is_listed_with_its_place(manifest):
    lines = {
        "generated:": None,
        "- i0": None,
        "- i0.default": "already listed at .*ops.yaml:2",
        "- add.Tensor": "already listed",
        "- no_such_op": "unknown op no_such_op",
        "- add.Tensr": "its overloads are Tensor",
        "- {op: no_such_op, optional: true}": None,
        "- {op: lcm, colour: red}": "unknown key 'colour'",
        "- lazy_test::shapeless": "lazy_test::shapeless has no shape rule",
        "- gcd_": "writes to an operand",
        "- poisson": "draws random numbers",
        "handwritten:": None,
        "- gcd": "gcd is handwritten, so it needs a function",
        "- {op: nonzero, function: 'os:nothing'}": "no function 'os:nothing'",
        "primitives: [bogus]": "'bogus'",
        "generatd: []": "unknown key 'generatd'",
        "handwritten: []": "repeated",
    }
    with pytest.raises(ManifestError) as raised:
        lazy.load_manifest(manifest("\n".join(lines)))
    expected = {line: text for line, text in enumerate(lines.values(), 1) if text}
    assert len(str(raised.value).splitlines()) == len(expected)
    for line, text in expected.items():
        raised.match(rf"ops\.yaml:{line}: .*{text}")
    assert aten.i0.default not in routing.router.entries


TEXT = "# Größe\ngenerated:\n  - i0\n  - op: aten::lcm\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "  \r").encode(),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        f"---\n{TEXT}\nrecorded:\n".encode("utf-16"),
    ],
    ids=["windows", "cr", "utf-16-be", "utf-16"],
)
def test_it_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "ops.yaml").write_bytes(saved)
    assert list(read_manifest(tmp_path / "ops.yaml", {})) == [aten.i0.default, aten.lcm.default]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (TEXT.encode("cp1252"), "UTF-8"),
        (b"generated:\n\t- i0", "line 2"),
        (b"- i0", "expected a mapping"),
        (b"generated: i0", "must be a list"),
        (b"[" * 100_000, "nesting"),
        (b" " * (MAX_BYTES + 1), "at most"),
    ],
    ids=["cp1252", "tab", "list", "scalar", "deep", "large"],
)
def test_a_file_that_is_no_manifest_is_refused(tmp_path, saved, message):
    (tmp_path / "ops.yaml").write_bytes(saved)
    with pytest.raises(ManifestError, match=f"ops.yaml.*{message}"):
        read_manifest(tmp_path / "ops.yaml", {})


def test_each_node_type_follows_its_schema():
    for op, entry in routing.router.entries.items():
        if entry.section != "handwritten":
            kind, arguments = node_type(op), op._schema.arguments
            operands = [a.name for a in arguments if "Tensor" in str(a.type)]
            assert list(kind.operand_names) == operands
            assert list(kind.attribute_names) == [
                a.name for a in arguments if a.name not in operands
            ]


def test_nodes_print_and_hash_by_what_they_compute():
    x, dims, total = layout_of(torch.ones(2, 3)), [1], node_type(aten.sum.dim_IntList)
    node = total((x, dims), {})
    dims[0] = 0
    assert repr(node) == (
        "aten.sum.dim_IntList(self=float32[2, 3][3, 1]@cpu, dim=[1], keepdim=False, dtype=None)"
        " -> float32[2][1]@cpu"
    )
    assert node.args[1] == [1]
    assert {node, total((x, [1], False), {"dtype": None})} == {node}
    assert hash(total((x, [-1]), {})) != hash(node)


def test_the_listing_is_sorted_and_repeatable(manifest):
    lines = lazy.describe_nodes().splitlines()
    assert lines == sorted(lines)
    assert "0x" not in "".join(lines)
    added = "aten.add.Tensor operands(self: Tensor, other: Tensor) attributes(alpha: number = 1)"
    assert f"{added} -> (Tensor)" in lines
    routing.router.entries = dict(reversed(routing.router.entries.items()))
    assert lazy.describe_nodes().splitlines() == lines

"""The file: that it lasts, that damage is found, and that writing it harms nothing."""

import errno
import json
import os
import stat
from contextlib import suppress

import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

import firesteel
from firesteel._compat.machine import runnable_instruction_sets
from firesteel.cli import main
from firesteel.saving import container
from firesteel.saving.container import Blob, MappedFile, write_file
from tests.ir.random_kernels import seeded
from tests.saving import first_format
from tests.saving.first_format import FIRST, FIRST_ATTENTION


@pytest.mark.parametrize("name", runnable_instruction_sets())
def test_a_file_of_the_first_format_still_runs(name, monkeypatch):
    """If this fails, mend the code. The file is never to be written again."""
    monkeypatch.setattr("firesteel.saving.loader.runnable_instruction_sets", lambda: [name])
    loaded, model = firesteel.load(FIRST), first_format.Model()
    for batch in (1, 3, 2):
        images, tokens = torch.randn(batch, 4, 32, 32), torch.randint(9, (batch, 5))
        with torch.no_grad():
            want = model(images, tokens=tokens)
        torch.testing.assert_close(loaded(images, tokens=tokens), want, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif("avx2" not in runnable_instruction_sets(), reason="needs AVX2")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_first_format_still_calls_attention():
    args = torch.randn(2, 128) / 8, torch.randn(128, 128).bfloat16()
    got = firesteel.load(FIRST_ATTENTION)(*args)
    torch.testing.assert_close(got, first_format.attention(*args), rtol=1e-4, atol=1e-4)


def test_safetensors_reads_it():
    with safetensors.safe_open(FIRST, "pt") as file:
        assert file.metadata() == {"firesteel_format": "1"}
        assert "model" in json.loads(bytes(file.get_tensor("model").tolist()))


def test_inspect_describes_it_and_loads_no_code(capsys, monkeypatch):
    monkeypatch.delattr("firesteel.runtime.cpu.Launch")
    assert main(["inspect", str(FIRST)]) == 0
    printed = capsys.readouterr().out
    for line in (
        "images: float32[batch, 4, 32, 32]",
        "result['scores']: float32[batch, 16]",
        "batch: from 1 to 8",
        "  sse2\n",
        "format 1",
    ):
        assert line in printed
    assert main(["inspect", __file__]) == 1 and "firesteel.save" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda data: b"", "too short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "checksum"),
        (lambda data: data.replace(b'format":"1"', b'format":"2"'), "newer format 2"),
        (lambda data: data.replace(b"firesteel_format", b"something_else__"), "not written by"),
        (lambda data: b"PK\3\4" + data, "not written by"),
    ],
)
def test_a_bad_file_is_named(change, message, path):
    path.write_bytes(change(FIRST.read_bytes()))
    with pytest.raises(ValueError, match=f"cannot load .*{path.name}.*{message}"):
        firesteel.load(path)


def test_only_a_regular_file_is_read_or_replaced(path):
    os.mkfifo(path)
    for place in (path, path.parent):
        with pytest.raises(ValueError, match="not a regular file"):
            firesteel.load(place)
    for place in (path, path.parent, path.parent / "missing" / "file"):
        with pytest.raises(OSError, match=r"firesteel\.save"):
            firesteel.save(torch.sin, place, (torch.ones(2),))
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_a_full_disk_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path.write_bytes(b"old")
    monkeypatch.setattr(container.os, "fsync", full)
    with pytest.raises(OSError, match=f"No space left.*{path.name}"):
        write_file(path, {"a": Blob(1, lambda: b"a")})
    assert [*path.parent.iterdir()] == [path] and path.read_bytes() == b"old"


def test_a_replaced_file_keeps_its_mode_and_its_links(path):
    path.touch(mode=0o600)
    (link := path.with_name("link")).symlink_to(path)
    write_file(link, {"a": Blob(1, lambda: b"a")})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and MappedFile(path).blob("a")[0] == ord("a")


def test_a_loaded_model_outlives_its_file(path):
    path.write_bytes(FIRST.read_bytes())
    loaded = firesteel.load(path)
    write_file(path, {"a": Blob(1, lambda: b"a")})
    images, tokens = torch.ones(1, 4, 32, 32), torch.ones(1, 5, dtype=torch.int64)
    torch.testing.assert_close(loaded(images, tokens), firesteel.load(FIRST)(images, tokens))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "file"


@seeded(150)
@given(st.integers(0, 4000) | st.integers(min_value=0), st.binary(min_size=1, max_size=9))
def test_any_changed_bytes_are_found(scratch, place, patch):
    data = FIRST.read_bytes()
    place %= len(data)
    changed = data[:place] + patch + data[place + len(patch) :]
    scratch.write_bytes(changed)
    if changed != data:
        with pytest.raises(ValueError, match="cannot load"):
            firesteel.load(scratch)


TAGS = ["variable", "apply", "weight", "list", "dict", "torch", "device", "float", "bytes", "x"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*TAGS, "", "add"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(TAGS), st.lists(inner, max_size=2), max_size=1)
    ),
    max_leaves=4,
)


def slots(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from slots(tree[key])


@pytest.mark.slow
@seeded(200)
@given(st.sampled_from(["model", "program.0"]), st.randoms(use_true_random=False), JSON)
def test_a_malformed_part_with_a_good_checksum_raises_only_value_errors(scratch, name, random, new):
    """What is read here is never run: a file that is wrong on purpose can hold any code."""
    file = MappedFile(FIRST)
    with safetensors.safe_open(FIRST, "pt") as listing:
        parts = {key: bytes(file.blob(key)) for key in listing.keys() if key != "checksum"}  # noqa: SIM118
    tree = json.loads(parts[name])
    owner, key = random.choice([*slots(tree)])
    owner[key] = new
    parts[name] = json.dumps(tree).encode()
    write_file(scratch, {key: Blob(len(x), lambda x=x: x) for key, x in parts.items()})
    assert main(["inspect", str(scratch)]) in (0, 1)
    with suppress(ValueError):
        try:
            firesteel.load(scratch)
        except RuntimeError as error:
            assert "this machine is" in str(error)


def test_deep_nesting_is_refused(path):
    text = b"[" * 100_000
    write_file(path, {"model": Blob(len(text), lambda: text)})
    with pytest.raises(ValueError, match="malformed"):
        firesteel.load(path)

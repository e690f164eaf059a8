"""What hits and what misses, as seen through `torch.compile`."""

import contextlib
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import firesteel
from firesteel import cache, pipeline
from firesteel._compat import machine
from firesteel.cache.key import Keyed, memory_key, source_digest
from firesteel.context.options import Options
from tests.aot.scenario import inputs, stack

pytestmark = pytest.mark.usefixtures("blocks_only")

HIT, MISS = (1, 0), (0, 1)


def model(x):
    return (x * 2).cos()


def start_again():
    torch.compiler.reset()
    firesteel.reset()


def hits_and_misses():
    return firesteel.stats().cache_hits, firesteel.stats().cache_misses


def run(function=model, **keywords):
    start_again()
    x = torch.arange(6.0)
    compiled = torch.compile(function, backend="firesteel", **keywords)
    torch.testing.assert_close(compiled(x), function(x))
    return hits_and_misses()


def test_a_hit_skips_tracing_and_compiling():
    assert [run(), run()] == [MISS, HIT]
    assert "aot_autograd" not in firesteel.stats().seconds
    assert run(lambda x: (x * 3).cos()) == MISS
    assert run(mode="max-autotune") == MISS


def test_a_deeper_model_uses_the_entries_of_a_shallower_one():
    x, weights = inputs(grad=False)
    for repeats in (2, 3):
        start_again()
        out = torch.compile(stack(), backend="firesteel")(x, weights * repeats)
        torch.testing.assert_close(out, stack()(x, weights * repeats))
    hits, misses = hits_and_misses()
    assert hits > 0 and misses == 0


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


STATES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "autocast_dtype": lambda: torch.autocast("cpu", torch.float16),
    "deterministic": lambda: setting(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "default_dtype": lambda: setting(
        torch.get_default_dtype, torch.set_default_dtype, torch.double
    ),
    "matmul_precision": lambda: setting(
        lambda: torch.backends.mkldnn.matmul.fp32_precision,
        lambda value: setattr(torch.backends.mkldnn.matmul, "fp32_precision", value),
        "bf16",
    ),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "memory_budget": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    "tag": lambda: torch.compiler.config.patch(cache_key_tag="other"),
}


def test_each_global_state_has_a_key_of_its_own():
    keys = [memory_key(Keyed.BLOCK_IN_MEMORY, ["cpu"], Options())]
    for state in STATES.values():
        with state():
            keys.append(memory_key(Keyed.BLOCK_IN_MEMORY, ["cpu"], Options()))
    assert len(set(keys)) == len(keys)
    assert memory_key(Keyed.BLOCK_IN_MEMORY, ["cpu"], Options()) == keys[0]


def test_global_state_reaches_the_disk_key():
    run()
    with STATES["tag"]():
        assert [run(), run()] == [MISS, HIT]


@pytest.mark.parametrize(
    "state",
    [
        lambda: torch.compiler.config.patch(force_disable_caches=True),
        lambda: torch._functorch.config.patch(joint_custom_pass=lambda graph, _: graph),
    ],
    ids=["disabled", "users_pass"],
)
def test_some_states_neither_read_nor_write(state):
    run()
    with state():
        assert run() == MISS
    assert cache.open_store().usage().entries == 1


def test_asking_for_a_dump_compiles_again_and_adds_no_entry(tmp_path, monkeypatch):
    run()
    monkeypatch.setenv("FIRESTEEL_DUMP_DIR", str(tmp_path))
    assert run() == MISS
    assert cache.open_store().usage().entries == 1


def test_a_copy_hits_unless_the_machine_differs(cache_dir, tmp_path, monkeypatch):
    run()
    shutil.copytree(cache_dir, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(cache_dir)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "copy"))
    assert run() == HIT
    monkeypatch.setattr(machine, "fingerprint", lambda device_types: {"instruction_set": "other"})
    assert run() == MISS


def test_the_source_digest_follows_contents_alone(tmp_path):
    for name, text in (("first", "x = 1"), ("copy", "x = 1"), ("edited", "x = 2")):
        (tmp_path / name / "part").mkdir(parents=True)
        (tmp_path / name / "part" / "module.py").write_text(text)
    digest = source_digest(tmp_path / "first")
    assert source_digest(tmp_path / "copy") == digest != source_digest(tmp_path / "edited")


def test_a_truncated_entry_is_compiled_and_stored_again(cache_dir):
    run()
    (path,) = cache_dir.glob("blocks/*")
    path.write_bytes(path.read_bytes()[:-100])
    assert [run(), run()] == [MISS, HIT]


def test_an_intact_entry_that_does_not_load_is_a_miss(cache_dir):
    run()
    (path,) = cache_dir.glob("blocks/*")
    path.unlink()
    key = bytes.fromhex(path.name.split(".")[0])
    cache.open_store().write(key, pickle.dumps(model).replace(b"model", b"nodel"))
    assert [run(), run()] == [MISS, HIT]


def test_an_unusable_folder_warns_once_and_the_run_goes_on(cache_dir, caplog):
    cache_dir.write_text("a file")
    assert [run(), run()] == [MISS, MISS]
    (message,) = [r.getMessage() for r in caplog.records if r.name.startswith("firesteel")]
    assert "FIRESTEEL_CACHE_DIR" in message


def test_a_hit_installs_the_guards_that_compiling_added():
    original = pipeline.compile_graph

    def relying_on_a_small_size(graph, job):
        size = graph.graph.find_nodes(op="placeholder")[0].meta["val"]
        bool(size < 10)
        return original(graph, job)

    def graphs_for(*sizes):
        start_again()
        compiled = torch.compile(model, backend="firesteel", dynamic=True)
        for size in sizes:
            torch.testing.assert_close(compiled(torch.ones(size)), model(torch.ones(size)))
        return firesteel.stats().graphs, *hits_and_misses()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "compile_graph", relying_on_a_small_size)
        assert graphs_for(4, 5) == (1, 0, 1)
        assert graphs_for(7, 9, 20) == (2, 1, 1)
    assert graphs_for(30, 11, 3) == (2, 2, 0)


EIGHT_PROCESSES = """
import json, multiprocessing, torch, torch._dynamo.backends.common, firesteel.aot.tracing

def work(_):
    barrier.wait()
    x = torch.arange(6.0)
    assert torch.equal(torch.compile(lambda x: x * 2 + 1, backend="firesteel")(x), x * 2 + 1)
    return firesteel.stats().cache_hits, firesteel.stats().cache_misses

torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
with context.Pool(8) as pool:
    print(json.dumps(pool.map(work, range(8), chunksize=1)))
"""


@pytest.mark.slow
def test_eight_processes_on_an_empty_cache_compile_once():
    command = [sys.executable, "-c", EIGHT_PROCESSES]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300)
    assert sorted(map(tuple, json.loads(done.stdout))) == [MISS] + [HIT] * 7
    assert cache.open_store().usage().entries == 2  # The block and the frame.

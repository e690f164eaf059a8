"""Loading kernels, and launching them on torch's threads."""

import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from firesteel.context.options import Options
from firesteel.runtime import cpu
from firesteel.targets.llvm import compile_kernels
from tests.ir.kernels import BY_NAME, SOFTMAX, case, sizes

DOUBLE = case("k", "outer(i0=n0)", "store(p1[i0], mul(load(f32, p0[i0]), 2))", *sizes((4096,)))
LARGE = 1 << 20


def compiled(case):
    return compile_kernels([case.request()], Options())[0].kernel


def doubles(launch, length=LARGE):
    x, result = torch.full([length], 1.5), torch.zeros(length)
    launch(x, result, length)
    return bool((result == 3).all())


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def workers(monkeypatch):
    """The threads that have taken a share, seen as each asks OpenMP for its number."""
    run, number, *rest = cpu._thread_pool()
    query, seen = ctypes.CFUNCTYPE(ctypes.c_int), set()
    spy = query(lambda: seen.add(threading.get_native_id()) or query(number)())
    monkeypatch.setattr(
        cpu, "_thread_pool", lambda: (run, ctypes.cast(spy, ctypes.c_void_p).value, *rest)
    )
    return seen


@pytest.mark.parametrize(
    ("threads", "length", "used"), [(3, LARGE, 3), (2, LARGE, 2), (1, LARGE, 0), (3, 1000, 0)]
)
def test_large_work_takes_as_many_threads_as_torch_is_set_to(
    threads, length, used, set_threads, workers
):
    set_threads(threads)
    assert doubles(compiled(DOUBLE).load(), length)
    assert len(workers) == used


def test_the_thread_count_holds_on_a_new_thread(set_threads, workers):
    set_threads(5)
    launch, x = compiled(DOUBLE).load(), torch.ones(LARGE)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, x, torch.empty(LARGE), LARGE).result()
    assert len(workers) == 5


@pytest.mark.parametrize(
    ("loops", "index"),
    [
        ("outer(i0=701), inner(j0=303)", "303*i0 + j0"),
        ("outer(i0=701), inner(j0=303)", "i0 + 701*j0"),
    ],
)
def test_results_are_the_same_with_any_number_of_threads(loops, index, set_threads):
    softmax = case("softmax", loops, SOFTMAX.format(index))
    launch, results = compiled(softmax).load(), []
    for threads in (1, 2, 5):
        set_threads(threads)
        tensors, _ = softmax.arguments({})
        launch(*tensors)
        results.append(tensors[1])
    assert all(torch.equal(result, results[0]) for result in results)


def test_the_first_check_wins_whichever_thread_fails_it(set_threads):
    set_threads(2)
    body = """
        x = load(i32, p0[i0])
        check(ne(x, 1), ValueError, "one")
        check(ne(x, 2), IndexError, "two")
    """
    launch, x = compiled(case("k", f"outer(i0={LARGE})", body)).load(), torch.zeros(LARGE).int()
    x[0], x[-1] = 2, 1
    with pytest.raises(ValueError, match="one"):
        launch(x)


def test_a_launch_inside_a_parallel_region_does_all_its_work(set_threads):
    set_threads(2)
    launch, done = compiled(DOUBLE).load(), []
    worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    parallel = ctypes.CFUNCTYPE(None, worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel(cpu._thread_pool()[0])(worker(lambda _: done.append(doubles(launch))), None, 2, 0)
    assert done == [True, True]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_threads_that_it_lacks(set_threads):
    set_threads(2)
    launch, x, result = compiled(DOUBLE).load(), torch.ones(LARGE), torch.zeros(LARGE)
    assert doubles(launch)
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            launch(x, result, LARGE)
            os._exit(int(result.numpy().min() != 2))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_threads_compile_load_and_launch_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: doubles(compiled(DOUBLE).load(), 50000), range(12)))


def test_kernels_of_one_name_stay_apart():
    negate = case("k", "outer(i0=n0)", "store(p1[i0], neg(load(f32, p0[i0])))", *sizes((9,)))
    first, second = compiled(DOUBLE).load(), compiled(negate).load()
    assert doubles(first, 9) and not doubles(second, 9)


def test_code_is_unmapped_with_its_launch():
    def executable_bytes():
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    kernel, before = compiled(DOUBLE), executable_bytes()
    launches = [kernel.load() for _ in range(500)]
    assert executable_bytes() > before
    launches.clear()
    assert executable_bytes() <= before


def test_damaged_code_and_missing_functions_are_refused():
    kernel = compiled(BY_NAME["atan_f32"])
    with pytest.raises(ValueError, match="damaged"):
        dataclasses.replace(kernel, code=kernel.code[:-1]).load()
    with pytest.raises(ValueError, match="no_such_function"):
        dataclasses.replace(kernel, imports=(("no_such_function", 0),)).load()


def test_views_parameters_and_subclasses_give_their_own_data():
    class Marked(torch.Tensor):
        pass

    launch, x = compiled(DOUBLE).load(), torch.arange(9.0)
    for source in (x[3:], torch.nn.Parameter(x[3:]), x[3:].as_subclass(Marked)):
        result = torch.zeros(6)
        launch(source, result, 6)
        assert torch.equal(result, 2 * x[3:])


def test_a_tensor_without_storage_raises():
    launch, x = compiled(DOUBLE).load(), torch.ones(4)
    with pytest.raises(RuntimeError, match="storage"):
        launch(x.to_sparse(), x, 4)


def test_wrong_arguments_are_refused():
    launch, x = compiled(DOUBLE).load(), torch.zeros(4)
    with pytest.raises(TypeError, match="2 tensors, 1 integers and 0 floats, not 2"):
        launch(x, x)
    with pytest.raises(TypeError):
        launch(x, x, 1.5)
    with pytest.raises(AttributeError, match="data_ptr"):
        launch(x, 4, 4)


@pytest.mark.slow
def test_a_kernel_runs_in_another_process_without_llvm(tmp_path):
    torch.save(compiled(BY_NAME["atan_f32"]), tmp_path / "kernel")
    script = """
import sys, torch
from firesteel._compat.machine import fingerprint
x, result = torch.linspace(-3, 3, 64), torch.zeros(64)
torch.load(sys.argv[1], weights_only=False).load()(x, result)
fingerprint(["cpu"])
assert torch.allclose(result[:20], x[:20].atan()) and "llvmlite.binding" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "kernel"], check=True)


@pytest.mark.slow
def test_kernels_share_a_preloaded_openmp_with_torch(tmp_path):
    """A renamed copy of torch's libgomp stands in for Intel's libiomp5."""
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    original = next(Path(path) for path in mapped if Path(path).name.startswith("libgomp"))
    other = tmp_path / "libother.so"
    other.write_bytes(original.read_bytes().replace(b"libgomp", b"libgomq"))
    torch.save(compiled(DOUBLE), tmp_path / "kernel")
    script = f"""
import os, sys, torch
launch = torch.load(sys.argv[1], weights_only=False).load()
torch.set_num_threads(3)
x, result = torch.ones({LARGE}), torch.zeros({LARGE})
threads = set(os.listdir("/proc/self/task"))
launch(x, result, {LARGE})
assert set(os.listdir("/proc/self/task")) == threads and (result == 2).all()
"""
    command = [sys.executable, "-c", script, tmp_path / "kernel"]
    settings = {"LD_PRELOAD": str(other), "OMP_NUM_THREADS": "3"}
    subprocess.run(command, check=True, env=os.environ | settings)

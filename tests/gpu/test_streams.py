"""Streams and events, inside a compiled function and around it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import firesteel
from tests.gpu.support import MODES, assert_like_eager, assert_near, compiled, randn

pytestmark = pytest.mark.gpu


def keep_busy():
    """What follows on the current stream runs long after it was asked for."""
    torch.cuda._sleep(50_000_000)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("by_event", [False, True])
def test_a_fork_and_a_join(mode, by_event):
    side = torch.cuda.Stream()

    def forked(x, weight):
        hidden = x @ weight
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            slow = hidden.sin() @ weight
            done = side.record_event()
        quick = hidden.cos()
        if by_event:
            torch.cuda.current_stream().wait_event(done)
        else:
            torch.cuda.current_stream().wait_stream(side)
        return slow + quick

    x, weight = randn("cuda", 2048, 2048, grad=True), randn("cuda", 2048, 2048) / 45
    assert_like_eager(forked, x, weight, share=1e-3, mode=mode, calls=3, fullgraph=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_like_eager(forked, x, weight, share=1e-3, mode=mode, calls=3)


@pytest.mark.parametrize("mode", MODES)
def test_work_on_a_side_stream_keeps_its_place_there(mode):
    side, done = torch.cuda.Stream(), torch.cuda.Event()

    def doubled(x):
        with torch.cuda.stream(side):
            x.mul_(2)
            done.record()
            return x + 1

    ours, x, reader = compiled(doubled, mode), torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    for call in range(1, 5):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            keep_busy()
            x.fill_(call)
        keep_busy(), keep_busy()
        y = ours(x)
        with torch.cuda.stream(side):
            on_the_side = y.clone()
        with torch.cuda.stream(reader):
            done.wait()
            after_the_event = x.clone()
        torch.cuda.synchronize()
        assert on_the_side.eq(2 * call + 1).all() and after_the_event.eq(2 * call).all()


def test_an_event_from_outside_is_waited_for():
    side, ready = torch.cuda.Stream(), torch.cuda.Event()

    def read(x, y):
        y = y + 1
        torch.cuda.current_stream().wait_event(ready)
        return x + y

    ours, x = compiled(read, fullgraph=True), torch.zeros(8, device="cuda")
    for call in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            keep_busy()
            x.fill_(call)
            ready.record()
        assert ours(x, torch.zeros_like(x)).eq(call + 1).all()


def test_a_wait_for_a_copy_that_the_cpu_reads_is_kept_or_refused():
    def round_trip(x, host):
        host.copy_(x + 1, non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return host.view(2, 4)

    args = torch.ones(8, device="cuda"), torch.zeros(8).pin_memory()
    with pytest.raises(Exception, match=r"cannot keep the order of (?s:.*)test_streams\.py"):
        compiled(round_trip, fullgraph=True)(*args)


def test_a_cached_kernel_runs_in_a_new_thread_and_on_a_busy_stream():
    def function(x):
        return (x.sin() * 2).softmax(-1)

    memory = randn("cuda", 64 * 512 + 1)
    aligned, unaligned = memory[:-1].view(64, 512), memory[1:].view(64, 512)
    compiled(function)(aligned)
    torch.compiler.reset()
    firesteel.reset()
    ours = compiled(function)
    ours(aligned)
    assert firesteel.stats().cache_hits == 1
    with ThreadPoolExecutor(1) as pool:
        assert_near(pool.submit(ours, unaligned).result(), function(unaligned))
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        late = aligned + 1
        assert_near(ours(late), function(late))

"""Runs a function as several gloo ranks on loopback."""

import multiprocessing
import os
import sys
import time
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# Ranks are forked from a process that has imported these, so that the suite pays for them once.
_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "firesteel.aot.tracing",
    "firesteel.blocks",
    "tests.support",
]


def run_ranks(function, count, folder, seconds=400, start_method="forkserver"):
    """Calls `function(rank, folder)` in each. They share a cache folder."""
    context = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(_SLOW_IMPORTS)
    ranks = [
        context.Process(target=_main, args=(function, rank, count, folder, seconds))
        for rank in range(count)
    ]
    deadline = time.monotonic() + seconds
    try:
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks):
                break
            assert wait(running, deadline - time.monotonic()), "the ranks did not end in time"
        assert [rank.exitcode for rank in ranks] == [0] * count
    finally:
        for rank in filter(lambda rank: rank.pid, ranks):
            rank.kill()
            rank.join()


def _main(function, rank, count, folder, seconds):
    from firesteel import pipeline
    from tests.support import schedule_and_verify

    pipeline.schedule = schedule_and_verify
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, FIRESTEEL_CACHE_DIR=str(folder / "cache"))
    torch.set_num_threads(1)
    timeout = timedelta(seconds=seconds)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=count, rank=rank)
    function(rank, folder)
    dist.barrier()
    dist.destroy_process_group()

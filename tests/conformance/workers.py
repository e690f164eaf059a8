"""Runs jobs in forked processes, so that a crash or a hang costs one job and no import."""

import multiprocessing
import signal
from collections import deque

# A worker's memory grows with every compile.
_JOBS_PER_WORKER = 60


def survive(work, jobs, timeout):
    """Yields each job with its result and None, or with None and what became of its process."""
    context = multiprocessing.get_context("fork")
    waiting = deque(jobs)
    while waiting:
        share = list(waiting)[:_JOBS_PER_WORKER]
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_serve, args=(work, share, sender), daemon=True)
        worker.start()
        sender.close()
        try:
            for job in share:
                waiting.popleft()
                result, accident = _receive(receiver, worker, timeout)
                yield job, result, accident
                if accident:
                    break
        finally:
            worker.kill()
            worker.join()
            receiver.close()


def _serve(work, jobs, sender):
    for job in jobs:
        sender.send(work(job))


def _receive(receiver, worker, timeout):
    if not receiver.poll(timeout):
        return None, f"no answer in {timeout} s"
    try:
        return receiver.recv(), None
    except EOFError:
        worker.join()
        code = worker.exitcode
        return None, f"crashed with {signal.Signals(-code).name if code < 0 else f'status {code}'}"

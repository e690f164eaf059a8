"""Runs jobs in other processes, so that a crash, a hang or a spoilt GPU context costs one job."""

import math
import multiprocessing
import signal
import time
import traceback
from multiprocessing.connection import wait

# A worker's memory grows with every compile. A spawned one has to import everything again.
_JOBS_PER_WORKER = {"fork": 60, "spawn": 250}


def survive(work, jobs, timeout, workers=1, method="fork", deadline=math.inf, reuse=True):
    """Yields each job with its result and None, or with None and what became of its process.

    Jobs come back as they finish. Those not finished at `deadline`, a `time.monotonic()`, do not.
    Without `reuse`, each job has a process to itself.
    """
    quota = _JOBS_PER_WORKER[method] if reuse else 1
    jobs, pool = iter(jobs), []
    try:
        # Workers start up while the first job is being chosen.
        pool.extend(_Worker(work, method, quota) for _ in range(workers))
        while time.monotonic() < deadline:
            for worker, job in zip([w for w in pool if w.is_idle], jobs):
                worker.give(job, timeout)
            busy = [worker for worker in pool if not worker.is_idle]
            if not busy:
                return
            until = min(deadline, *(worker.due for worker in busy))
            ready = wait([worker.pipe for worker in busy], max(until - time.monotonic(), 0))
            for worker in busy:
                if worker.pipe in ready:
                    yield worker.job, *worker.answer()
                elif time.monotonic() >= worker.due:
                    worker.stop()
                    yield worker.job, None, f"no answer in {timeout} s"
    finally:
        for worker in pool:
            worker.stop()


class _Worker:
    """Takes one job at a time, in a process that is replaced after any accident."""

    def __init__(self, work, method, quota):
        self.work, self.method, self.quota = work, method, quota
        self.job = self.due = None
        self._start()

    @property
    def is_idle(self):
        return self.due is None

    def give(self, job, timeout):
        if not self.process.is_alive():
            self._start()
        self.job, self.due = job, time.monotonic() + timeout
        self.pipe.send(job)

    def answer(self):
        try:
            result, accident = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode
            cause = signal.Signals(-code).name if code < 0 else f"status {code}"
            result, accident = None, f"crashed with {cause}"
        self.due = None
        self.jobs_left -= 1
        if accident or not self.jobs_left:
            self.stop()
        return result, accident

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()
        self.due = None

    def _start(self):
        context = multiprocessing.get_context(self.method)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(self.work, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self.jobs_left = self.quota


def _serve(work, pipe):
    while True:
        job = pipe.recv()
        try:
            pipe.send((work(job), None))
        except Exception:
            pipe.send((None, f"raised: {traceback.format_exc(limit=-3)[-1500:]}"))

"""An object in a fresh process with caches of its own, so that its compiles are timed from cold."""

import os
import pkgutil
import subprocess
import sys
import traceback
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


class WorkerError(Exception):
    """The worker raised, or died."""

    def __init__(self, message: str, details: str) -> None:
        super().__init__(message)
        self.details = details


def cache_settings(folder: Path) -> dict[str, str]:
    """Make the environment that keeps every compiler's cache in `folder`."""
    # Inductor keeps its precompiled header in the temporary folder, wherever its cache is.
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    return {
        "FIRESTEEL_CACHE_DIR": str(folder / "firesteel"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TMPDIR": str((folder / "tmp").resolve()),
    }


class Worker:
    """A process that holds one object, for use in a `with`. It prints to a log in its folder."""

    def __init__(self, folder: Path, environment: Mapping[str, str] | None = None) -> None:
        settings = {**os.environ, **cache_settings(folder), **(environment or {})}
        self._log = folder / "log.txt"
        self._connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=settings,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def create(self, factory: str, *args: object) -> None:
        """Make the object, with a `module:name` that only the worker imports."""
        self.call(factory, *args)

    def call(self, method: str, *args: object) -> Any:
        try:
            self._connection.send((method, args))
            failure, result = self._connection.recv()
        except (EOFError, ConnectionError):
            message = f"the process ended with status {self._process.wait()}"
            raise WorkerError(message, self._log.read_text(errors="replace")) from None
        if failure:
            raise WorkerError(*failure)
        return result

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(connection: Connection) -> None:
    subject = None
    while True:
        try:
            name, args = connection.recv()
        except EOFError:
            return
        try:
            if subject is None:
                subject, result = pkgutil.resolve_name(name)(*args), None
            else:
                result = getattr(subject, name)(*args)
            connection.send((None, result))
        except Exception as error:
            connection.send(((f"{type(error).__name__}: {error}", traceback.format_exc()), None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

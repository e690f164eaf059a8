"""The JSON file in which measurements accumulate."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / "results.json"
        saved = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.machine: dict[str, str] = saved.get("machine", this_machine())
        self.records: dict[str, Record] = saved.get("records", {})

    def put(self, key: str, record: Record) -> None:
        when = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.records[key] = {**record, "when": when, "commit": _commit()}
        self.save()

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.path.with_suffix(".partial")
        text = json.dumps({"machine": self.machine, "records": self.records}, indent=1)
        unfinished.write_text(text)
        unfinished.replace(self.path)


def this_machine() -> dict[str, str]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "CPU": cpu[1] if cpu else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "unset"),
        "Python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers")},
    }


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    found = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return found.stdout.strip()

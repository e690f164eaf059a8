"""The figures that the GPU's targets are set for, from whatever was measured."""

import statistics
from collections import defaultdict
from typing import Any


def summarise(records: dict[str, Any]) -> dict[str, float]:
    """Each is a ratio in which more is better. A wrong result counts toward none."""
    found: dict[str, float] = {}
    speeds = defaultdict(list)
    for key, record in records.items():
        subject, *case = key.split("/")
        runs = record.get("runs", {})
        times = {n: statistics.median(run["seconds"]) for n, run in runs.items() if run["right"]}
        if case[1:] == ["firesteel", "default", "cold"]:
            theirs = records.get(key.replace("/firesteel/", "/inductor/"), {})
            if record["right"] and theirs.get("right"):
                name = f"{subject}, {case[0]}: Inductor's time in the backend over firesteel's"
                found[name] = theirs["backend"] / record["backend"]
        elif {"copy", "firesteel"} <= times.keys():
            found[f"{case[0]}: share of a copy's bandwidth"] = times["copy"] / times["firesteel"]
        for name, seconds in times.items():
            contender, _, setting = name.partition("/")
            if contender == "firesteel" and f"inductor/{setting}" in times:
                speeds[case[0], setting].append(times[f"inductor/{setting}"] / seconds)
    for (mode, setting), ratios in speeds.items():
        name = f"{mode}, {setting}: Inductor's run time over firesteel's, over {len(ratios)} models"
        found[name] = statistics.geometric_mean(ratios)
    return found

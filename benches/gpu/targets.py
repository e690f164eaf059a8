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
        if case[2:] == ["default", "cold"] and case[1].startswith("firesteel"):
            theirs = records.get(f"{subject}/{case[0]}/inductor/default/cold", {})
            if "first_call" in record.keys() & theirs.keys():
                name = f"{subject}, {case[0]}: Inductor's first call over that of {case[1]}"
                found[name] = theirs["first_call"] / record["first_call"]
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

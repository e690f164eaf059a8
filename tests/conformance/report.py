"""What a sweep's verdicts add up to."""

from collections import Counter, defaultdict

_COLUMNS = ("Entries", "Samples", "Pass", "Fail", "torch fails", "No samples", "No fallback")


def complaint(verdict):
    """Why this verdict fails the sweep, if it does."""
    return "\n".join(f"  sample {at}: {why}" for at, why in verdict.failures.items()) or None


def table(verdicts):
    """In Markdown. The last column is a share of the entries that compile and run."""
    groups = defaultdict(list)
    for verdict in verdicts:
        source, _, *variant = verdict.case.split("/")
        groups[" ".join([f"{source}_db", *variant])].append(verdict)
    lines = [f"| Sweep | {' | '.join(_COLUMNS)} |", "|---" + "|--:" * len(_COLUMNS) + "|"]
    for name, group in groups.items():
        counts = Counter(verdict.outcome for verdict in group)
        lowered = sum(verdict.outcome == "passed" and not verdict.fallbacks for verdict in group)
        cells = (
            len(group),
            sum(v.passed + len(v.failures) + len(v.torch_failures) for v in group),
            *(counts[outcome] for outcome in ("passed", "failed", "torch fails", "no samples")),
            f"{lowered} ({lowered / max(counts['passed'] + counts['failed'], 1):.0%})",
        )
        lines.append(f"| {name} | {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def commonest_fallbacks(verdicts, count=20):
    entries = {(op, v.case.split("/")[1]) for v in verdicts for op in v.fallbacks}
    return Counter(op for op, _ in sorted(entries)).most_common(count)

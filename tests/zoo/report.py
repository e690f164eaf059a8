"""What the verdicts on many models add up to."""

from collections import Counter, defaultdict

_COLUMNS = (
    "Models",
    "Not built",
    "Match",
    "Fail",
    "torch fails",
    "Repeat a layer",
    "Share",
    "Graph break",
)


def table(verdicts):
    """In Markdown. The last four columns count models that match."""
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[f"`{verdict.model.partition('/')[0]}`"].append(verdict)
    lines = [f"| Library | {' | '.join(_COLUMNS)} | No fallback |"]
    lines.append("|---" + "|--:" * (len(_COLUMNS) + 1) + "|")
    for name, group in (groups | {"All": verdicts}).items():
        counts = Counter(verdict.outcome for verdict in group)
        matching = [verdict for verdict in group if verdict.outcome == "matches"]
        repeating = [verdict for verdict in matching if verdict.repeats]
        sharing = sum(verdict.shares for verdict in repeating)
        cells = (
            len(group),
            *(counts[outcome] for outcome in ("not built", "matches", "failed", "torch fails")),
            len(repeating),
            f"{sharing} ({sharing / max(len(repeating), 1):.0%})",
            sum(verdict.has_break for verdict in repeating),
            sum(not verdict.fallbacks for verdict in matching),
        )
        lines.append(f"| {name} | {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def exception(verdict):
    """What keeps a model from matching with its layers shared, if anything does."""
    if verdict.outcome != "matches":
        return f"{verdict.outcome}: {verdict.unbuilt or verdict.failure}"
    if verdict.repeats and not verdict.shares:
        return f"does not share: {' '.join(verdict.refusals) or 'no two layers are traced alike'}"
    return None


def commonest_fallbacks(verdicts, count=20):
    return Counter(op for verdict in verdicts for op in verdict.fallbacks).most_common(count)

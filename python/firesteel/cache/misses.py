"""Telling the user why a key found nothing in the disk cache."""

import json
import logging
from contextlib import suppress

from . import open_store
from .key import DiskKey

log = logging.getLogger(__name__)

_MOST_DIFFERENCES_SHOWN = 6


def log_miss(
    what: str, key: DiskKey, if_unknown: str = "nothing is stored with these ops and inputs"
) -> None:
    """Log why `key` missed. The folder is searched only if somebody is listening."""
    if log.isEnabledFor(logging.DEBUG):
        log.debug("%s %s missed the disk cache: %s", what, key, _reason(key) or if_unknown)


def _reason(key: DiskKey) -> str | None:
    wanted, candidates = json.loads(key.label), []
    for label in open_store().labels(key.ending):
        with suppress(ValueError):  # Another version may label its entries otherwise.
            if isinstance(stored := json.loads(label), dict):
                candidates.append(_differences(stored, wanted))
    if not candidates:
        return None
    nearest = min(candidates, key=len)
    if not nearest:
        return "its entries are for other dynamic sizes, or did not load"
    shown, rest = nearest[:_MOST_DIFFERENCES_SHOWN], nearest[_MOST_DIFFERENCES_SHOWN:]
    return "; ".join([*shown, f"and {len(rest)} more"] if rest else shown)


def _differences(stored: dict[str, str], wanted: dict[str, str]) -> list[str]:
    return [
        f"{name} was {stored.get(name, 'absent')} and is {wanted.get(name, 'absent')}"
        for name in wanted | stored
        if stored.get(name) != wanted.get(name)
    ]

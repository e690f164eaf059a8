"""Inductor's settings in firesteel's terms, so that a script tuned for it runs as it is."""

import logging
from collections.abc import Container, Mapping

from torch._inductor import config

log = logging.getLogger(__name__)

_OPTIONS = {"fallback_random": "eager_random", "freezing": "freeze"}
# By whether Inductor would use CUDA graphs, and whether it would tune.
_MODE_SETTINGS = ("triton.cudagraphs", "max_autotune")
_MODES = {
    (True, False): "reduce-overhead",
    (True, True): "max-autotune",
    (False, True): "max-autotune-no-cudagraphs",
}


def translated(
    mode: str | None, options: Mapping[str, object] | None, own: Container[str]
) -> tuple[str | None, dict[str, object]]:
    """Give the mode and options with Inductor's replaced. A name that neither has is left in.

    Options of firesteel's `own` come first, then Inductor's options, then Inductor's config.
    """
    given = dict(options or {})
    theirs = {}
    for name in [name for name in given if isinstance(name, str) and name not in own]:
        # Inductor takes dashes for underscores.
        if (spelt := name.replace("-", "_")) in config._config:  # type: ignore[attr-defined]
            theirs[spelt] = given.pop(name)

    def take(name: str) -> bool:
        return bool(theirs.pop(name, getattr(config, name)))

    inherited = {ours: take(name) for name, ours in _OPTIONS.items()}
    replays, tunes = map(take, _MODE_SETTINGS)
    if theirs:
        log.info("Passing over options that only Inductor has: %s", ", ".join(theirs))
    if mode in (None, "default"):
        mode = _MODES.get((replays, tunes), mode)
    return mode, inherited | given

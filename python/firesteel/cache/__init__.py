"""The disk cache: where it lives, and what is in it. Importing this does not import torch."""

import functools
import os
from pathlib import Path

from .store import Store, Usage
from .trust import Trust

__all__ = ["Store", "Usage", "open_store"]


def open_store() -> Store:
    """Open the cache in `FIRESTEEL_CACHE_DIR`, or else in the user's cache folder."""
    return _store_in(_folder(), os.environ.get("FIRESTEEL_CACHE_GROUP"))


def _folder() -> Path | None:
    try:
        folder = os.environ.get("FIRESTEEL_CACHE_DIR")
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("firesteel")
        path = Path(os.path.expanduser(folder))
        return None if path.parts[:1] == ("~",) else path.absolute()
    except (RuntimeError, FileNotFoundError):  # No home folder, or no working directory.
        return None


@functools.cache
def _store_in(folder: Path | None, group: str | None) -> Store:
    """Make one store for each folder, so that a process warns about a folder once."""
    return Store(folder, Trust(group))

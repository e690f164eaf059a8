"""The disk cache: where it lives, and what is in it. Importing this does not import torch."""

import functools
import os
from pathlib import Path

from .store import Store, Usage

__all__ = ["Store", "Usage", "open_store"]


def open_store() -> Store:
    """The cache in `FIRESTEEL_CACHE_DIR`, or else in the user's cache folder."""
    folder = os.environ.get("FIRESTEEL_CACHE_DIR")
    if not folder:
        import platformdirs

        folder = platformdirs.user_cache_dir("firesteel")
    return _store_in(Path(os.path.expanduser(folder)).absolute())


@functools.cache
def _store_in(folder: Path) -> Store:
    """One for each folder, so that a process warns about a folder once."""
    return Store(folder)

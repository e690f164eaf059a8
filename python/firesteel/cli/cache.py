"""`firesteel cache info` and `firesteel cache clear`."""

import sys

from rich.filesize import decimal

from ..cache import Usage, open_store


def run(action: str) -> int:
    """Show or empty the cache, and return the exit status."""
    store = open_store()
    try:
        if action == "info":
            usage = store.usage()
            print(f"folder   {store.folder}")
            print(f"entries  {usage.entries} (at most {store.max_entries})")
            print(f"size     {decimal(usage.bytes)} (at most {decimal(store.max_bytes)})")
        elif action == "clear":
            print(f"Removed {_describe(store.clear())} from {store.folder}")
        else:
            raise ValueError(f"The cache has no action {action!r}. It has 'info' and 'clear'.")
    except OSError as error:
        print(f"firesteel {store.explain(error)}", file=sys.stderr)
        return 1
    return 0


def _describe(usage: Usage) -> str:
    noun = "entry" if usage.entries == 1 else "entries"
    return f"{usage.entries} {noun} ({decimal(usage.bytes)})"

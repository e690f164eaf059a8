"""The torch versions that firesteel works with."""

import re

OLDEST = (2, 11)
NEWEST = (2, 16)


def check_torch_version(version: str) -> None:
    """Refuse an unsupported torch before a private API that has moved fails obscurely."""
    release = tuple(int(part) for part in re.findall(r"\d+", version)[:2])
    if not OLDEST <= release <= NEWEST:
        oldest, newest = (".".join(map(str, end)) for end in (OLDEST, NEWEST))
        raise RuntimeError(
            f"firesteel works with torch {oldest} to {newest}, and this is torch {version}. "
            f"Install a supported one, such as with: pip install 'torch=={newest}.*'"
        )

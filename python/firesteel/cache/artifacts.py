"""Lets torch's cache artifacts carry entries to another machine. Importing this sets that up."""

from .._compat.artifacts import accept_artifacts, record_artifact
from . import open_store

__all__ = ["record_artifact"]


def _restore(key: bytes, body: bytes) -> None:
    label, _, payload = body.partition(b"\n")
    store = open_store()
    if payload not in store.read(key):
        store.write(key, payload, label)


accept_artifacts(_restore)

"""Entries of the disk cache among what `torch.compiler.save_cache_artifacts` gathers."""

from collections.abc import Callable

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

_KIND = "firesteel"


def accept_artifacts(restore: Callable[[bytes, bytes], None]) -> None:
    """Has `torch.compiler.load_cache_artifacts` give each entry's key and body to `restore`."""

    class EntryArtifact(CacheArtifact):
        @staticmethod
        def type() -> str:
            return _KIND

        def populate_cache(self) -> None:
            restore(bytes.fromhex(self.key), self.content)

    CacheArtifactFactory.register(EntryArtifact)


def record_artifact(key: bytes, body: bytes) -> None:
    CacheArtifactManager.record_artifact(_KIND, key.hex(), body)

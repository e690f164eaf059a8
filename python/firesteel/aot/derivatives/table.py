"""The derivatives of one block: in memory, on disk, or yet to be compiled."""

import hashlib
import logging
import pickle
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from ... import cache, runtime
from ..._compat.aot.fresh_sizes import size_function
from ..._compat.dynamo.frames import compile_lock
from ..._compat.tensors.dispatch import pristine_state
from ...cache.key import DiskKey, Keyed, disk_key
from ...context.collector import collection_postponed
from ...context.session import Session
from ...errors import CompileError
from .. import entries
from .listing import NotDifferentiable
from .names import Name
from .origin import Origin
from .steps import Derivative, Step

if TYPE_CHECKING:
    from .blueprint import Blueprint

log = logging.getLogger(__name__)


class LoadedDerivative:
    def __init__(self, derivative: Derivative) -> None:
        self.program, self.needs, self.keeps = derivative[:3]
        self.run = runtime.load_replayed(derivative.program)
        self.sizes, self.fits = size_function(derivative.sizes), size_function(derivative.guards)


class DerivativeTable:
    def __init__(self, origin: Origin, session: Session) -> None:
        blueprint = origin.blueprint()
        if isinstance(blueprint, str):
            raise _refusal(blueprint)
        self.blueprint: Blueprint = blueprint
        self._origin, self._session = origin, session
        self._loaded: dict[tuple[object, ...], list[LoadedDerivative]] = {}

    def find(
        self, steps: tuple[Step, ...], symbols: Sequence[int], known: Collection[Name]
    ) -> LoadedDerivative:
        variants = self._loaded.setdefault((steps, frozenset(known)), [])
        for variant in variants:
            if variant.fits(symbols):
                return variant
        recorder = self._session.recorder
        with compile_lock, recorder.phase("other"), collection_postponed(), pristine_state():
            variants.append(variant := self._load_or_compile(steps, symbols, known))
        recorder.add(
            kernels=variant.program.kernel_count,
            fallback_ops=variant.program.fallback_ops,
            library_ops=variant.program.library_ops,
        )
        return variant

    def _load_or_compile(
        self, steps: tuple[Step, ...], symbols: Sequence[int], known: Collection[Name]
    ) -> LoadedDerivative:
        session, key = self._session, self._key(steps, known)
        for stored in _stored(key) if key else ():
            if stored.fits(symbols):
                session.recorder.add(cache_hits=1)
                return stored
        from .tracing import compile_derivative

        try:
            derivative = compile_derivative(
                self.blueprint, self._origin.holding, steps, symbols, known, session
            )
        except NotDifferentiable as reason:
            raise _refusal(str(reason)) from None
        session.recorder.add(cache_misses=1)
        if key is not None:
            entries.store(key, entries.pickled(key, derivative))
        return LoadedDerivative(derivative)

    def _key(self, steps: tuple[Step, ...], known: Collection[Name]) -> DiskKey | None:
        options, identity = self.blueprint.options, self._origin.identity()
        if identity is None or entries.reason_against_the_cache(options, self._session):
            return None
        subject = hashlib.sha256(identity + repr((steps, sorted(known))).encode()).digest()
        return disk_key(Keyed.BLOCK_ON_DISK, subject, self.blueprint.modes.autocasts, options)


def _stored(key: DiskKey) -> Iterator[LoadedDerivative]:
    for payload in cache.open_store().read(key.name):
        try:
            yield LoadedDerivative(pickle.loads(payload))
        except Exception:
            # It may name a class or an operator that this process lacks.
            log.debug("passing over cache entry %s", key, exc_info=True)


def _refusal(reason: str) -> CompileError:
    return CompileError(
        "firesteel cannot run backward through a compiled block with create_graph=True or with "
        f"batched gradients, because {reason}. Leave that part of the model uncompiled, with "
        "`torch.compiler.disable`."
    )

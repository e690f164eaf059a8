"""Getting a frame its code: from the disk cache if it is there, and else by tracing and storing."""

import logging
from collections.abc import Callable
from contextlib import suppress

import torch

from .. import cache
from .._compat.dynamo import loading
from .._compat.dynamo.frames import PendingFrame, Verdict
from .._compat.dynamo.guards import Interrupts
from .._compat.dynamo.tracing_notes import TracingNotes, noting
from ..aot.entries import reason_against_the_cache
from ..cache.key import DiskKey, Keyed, disk_key
from ..cache.misses import log_miss
from ..context.options import Options
from ..context.session import Session
from ..user_code.witness import Undescribable, Witness, digest
from .finding import Candidate, Differs

log = logging.getLogger(__name__)

_OUTLINE_DEPTH = 2


def serve(
    frame: PendingFrame,
    trace: Callable[[], Verdict],
    interrupts: Interrupts,
    options: Options,
    session: Session,
) -> Verdict:
    recorder, code = session.recorder, frame.code
    name = f"frame {code.co_name} ({code.co_filename}:{code.co_firstlineno})"
    with recorder.phase("cache"):
        key = _key(frame, name, options, session)
        stored = [] if key is None else [*cache.open_store().read(key.name)]
        verdict = None if key is None else _find(frame, name, key, stored, interrupts, session)
    if verdict is not None:
        recorder.add(frames_loaded=1)
        return verdict
    if key is None:
        verdict = trace()
    else:
        used_a_gpu = torch.cuda.is_initialized()
        with noting(frame) as notes:
            verdict = trace()
        # The key names the GPUs only if one was in use.
        if verdict.guarded_code is not None and used_a_gpu == torch.cuda.is_initialized():
            with recorder.phase("cache"), cache.open_store().turn(key.name):
                if not _was_stored_meanwhile(frame, key, stored):
                    _store(frame, name, key, notes)
    recorder.add(frames_traced=int(verdict.guarded_code is not None))
    return verdict


def _key(frame: PendingFrame, name: str, options: Options, session: Session) -> DiskKey | None:
    reason = reason_against_the_cache(options, session) or loading.reason_to_trace(frame)
    if reason is not None:
        log.debug("%s is neither looked up nor stored: %s", name, reason)
        return None
    witness = Witness()
    outline = {variable: _outline(value, 0) for variable, value in frame.locals.items()}
    subject = digest([witness.of_code(frame.code), sorted(outline.items())]).encode()
    uses_triton = torch.cuda.is_initialized() or options.target == "triton"
    state = {part: witness.member(value) for part, value in loading.tracing_state(frame).items()}
    state["module"] = witness.of_globals(frame.globals)
    return disk_key(Keyed.FRAME, subject, ["cuda"] * uses_triton, options, state)


def _outline(value: object, depth: int) -> object:
    """Tell unrelated calls of one function apart, so that they do not crowd each other out."""
    kind = type(value).__qualname__
    if isinstance(value, torch.Tensor):
        return kind, str(value.dtype), value.dim(), value.requires_grad
    if isinstance(owner := getattr(value, "__self__", value), torch.nn.Module):
        modules = [*torch.nn.Module.modules(owner)]
        weights = (
            x for x in torch.nn.Module.parameters(owner) if not torch.nn.parameter.is_lazy(x)
        )
        return (
            [repr(type(x)) for x in modules],
            [[*x.shape] for x in weights],
            owner.training,
        )
    if depth < _OUTLINE_DEPTH and type(value) in (tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return [_outline(item, depth + 1) for item in items]  # type: ignore[attr-defined]
    return kind


def _find(
    frame: PendingFrame,
    name: str,
    key: DiskKey,
    stored: list[bytes],
    interrupts: Interrupts,
    session: Session,
) -> Verdict | None:
    """An entry may name a class or an operator that this process lacks, and so raise anything."""
    witness, candidates = Witness(), []
    for payload in stored:
        try:
            candidates.append(Candidate(frame, payload, witness))
        except Exception:
            log.debug("passing over an entry for %s", name, exc_info=True)
    if not candidates:
        log_miss(name, key, "nothing is stored for this code and such arguments")
    for candidate in sorted(candidates, key=lambda x: x.preamble.sizes.dynamic_count):
        try:
            candidate.check()
            verdict = candidate.load(interrupts, session)
        except (Differs, Undescribable) as reason:
            log.debug("%s differs from an entry in the disk cache: %s", name, reason)
        except Exception:
            log.debug("passing over an entry for %s", name, exc_info=True)
        else:
            log.debug("%s is in the disk cache", name)
            return verdict
    return None


def _was_stored_meanwhile(frame: PendingFrame, key: DiskKey, earlier: list[bytes]) -> bool:
    """Processes that start together would else fill all of the key's slots with one frame."""
    for payload in cache.open_store().read(key.name):
        if payload not in earlier:
            with suppress(Exception):
                Candidate(frame, payload, Witness()).check()
                return True
    return False


def _store(frame: PendingFrame, name: str, key: DiskKey, notes: TracingNotes) -> None:
    from .storing import entry_for  # Only a miss pays for importing it.

    witness = Witness()
    witness.of_code(frame.code)
    try:
        payload = entry_for(frame, notes, witness)
    except Undescribable as reason:
        log.debug("%s is not stored: %s", name, reason)
    except Exception:
        # Users' objects refuse to be read or pickled with exceptions of every type.
        log.debug("%s is not stored", name, exc_info=True)
    else:
        cache.open_store().write(key.name, payload, key.label)

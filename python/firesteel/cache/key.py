"""The one list of what decides compiled code beside its graph, and the keys made from it."""

import dataclasses
import functools
import hashlib
import json
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from enum import Flag, auto
from pathlib import Path
from typing import NamedTuple

import torch

from .._compat import global_state, machine
from ..context.options import Options
from ..user_code import extensions
from .patches import patches_digest

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent.parent
_LONGEST_TEXT_SHOWN = 60


class Keyed(Flag):
    """The things that are kept under a key. Each depends on some of the parts."""

    LAYER = auto()  # A layer's trace, within one graph. Traced code can switch its parts.
    LAZY_TRACE = auto()  # Looked up at every run, so its parts are quick to read.
    BLOCK_IN_MEMORY = auto()
    BLOCK_ON_DISK = auto()
    FRAME = auto()
    GPU_BINARY = auto()  # A Triton kernel that a launch turned out to need.


class KeyInputs(NamedTuple):
    device_types: list[str]
    options: Options | None
    # Dynamo's settings, and what it was asked for, as text.
    tracing: Mapping[str, str] | None = None


class Part(NamedTuple):
    """A named part of a key. A log names the items of a dict or a dataclass one by one."""

    name: str
    keys: Keyed
    read: Callable[[KeyInputs], object]
    # Whether a value means nothing to another process.
    is_local: Callable[[object], bool] = lambda value: False


@functools.cache
def source_digest(package: Path) -> str:
    """Hash a package by contents rather than by dates or places, so that a copy is the same."""
    digest = hashlib.sha256()
    for folder, inner, files in os.walk(package):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(name for name in files if name.endswith((".py", ".so"))):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                content = file.read()
            digest.update(f"{folder.removeprefix(str(package))}/{name} {len(content)}\n".encode())
            digest.update(content)
    return digest.hexdigest()


def _unique_if_unnamed(digest: str | None) -> str | uuid.UUID:
    """Make no two keys equal under code that cannot be told from other code."""
    return uuid.uuid4() if digest is None else digest


def _additions_digest() -> str | None:
    if not (additions := extensions.of_shipped_ops()):
        return ""
    from ..user_code.code_hash import code_hash

    return code_hash(additions)


def _is_unnamed(digest: object) -> bool:
    return isinstance(digest, uuid.UUID)


def _holds_a_function(settings: object) -> bool:
    return isinstance(settings, dict) and any(map(callable, settings.values()))


_PLATFORM = Keyed.BLOCK_ON_DISK | Keyed.FRAME | Keyed.GPU_BINARY
_CODE = Keyed.BLOCK_ON_DISK | Keyed.FRAME | Keyed.BLOCK_IN_MEMORY
_SETTING = _CODE | Keyed.LAZY_TRACE
_MODE = _SETTING | Keyed.LAYER

# The thread count is no part: kernels ask for it each time they run.
PARTS = (
    Part("python", _PLATFORM, lambda _: sys.implementation.cache_tag),
    Part("torch", _PLATFORM, lambda _: str(torch.__version__)),
    Part("torch_commit", _PLATFORM, lambda _: torch.version.git_version),
    Part("firesteel", _PLATFORM, lambda _: source_digest(_PACKAGE)),
    Part("machine", _PLATFORM, lambda asked: machine.fingerprint(asked.device_types)),
    Part("options", _SETTING, lambda asked: asked.options),
    Part("cache_key_tag", _SETTING | _PLATFORM, lambda _: torch.compiler.config.cache_key_tag),
    Part("grad_mode", _MODE, lambda _: torch.is_grad_enabled()),
    Part("inference_mode", _SETTING, lambda _: torch.is_inference_mode_enabled()),
    Part("autocast", _MODE, lambda asked: global_state.autocast_state(asked.device_types)),
    Part("deterministic", _MODE, lambda _: torch.are_deterministic_algorithms_enabled()),
    Part("warn_only", _SETTING, lambda _: torch.is_deterministic_algorithms_warn_only_enabled()),
    Part("default_dtype", _SETTING, lambda _: torch.get_default_dtype()),
    Part("flush_denormal", _SETTING, lambda _: global_state.flushes_denormals()),
    Part("backends", _MODE, lambda _: global_state.kernel_choices()),
    Part("functorch", _SETTING, lambda _: global_state.aot_autograd_settings(), _holds_a_function),
    Part(
        "saved_tensor_hooks",
        _SETTING,
        lambda _: [(id(hook), hook.code) for hook in global_state.inlined_saved_tensor_hooks()],
        is_local=bool,
    ),
    Part("patches", _CODE, lambda _: _unique_if_unnamed(patches_digest()), _is_unnamed),
    Part("extensions", _CODE, lambda _: _unique_if_unnamed(_additions_digest()), _is_unnamed),
    Part("tracing", Keyed.FRAME, lambda asked: asked.tracing),
    Part("registrations", Keyed.LAZY_TRACE, lambda _: extensions.serials()),
)
_PARTS_OF = {keyed: [part for part in PARTS if keyed in part.keys] for keyed in Keyed}


@dataclasses.dataclass(frozen=True)
class DiskKey:
    """The key of an entry: what was compiled, and the text of each part's value."""

    subject: bytes
    parts: Mapping[str, str]

    def __str__(self) -> str:
        return self.name.hex()[:16]

    @functools.cached_property
    def name(self) -> bytes:
        """The entry's name in the store."""
        whole = repr((self.subject, self.parts)).encode()
        return hashlib.sha256(whole).digest() + self.ending

    @property
    def ending(self) -> bytes:
        """The end of the name, which all entries for this subject have in common."""
        return hashlib.sha256(self.subject).digest()[:8]

    @property
    def label(self) -> bytes:
        """The parts as JSON, which is stored with the entry so that a miss can be explained."""
        return json.dumps({name: _shortened(text) for name, text in self.parts.items()}).encode()


def memory_key(keyed: Keyed, device_types: Iterable[str], options: Options | None = None) -> str:
    """Read the parts of a key that stays in this process."""
    request = KeyInputs(sorted(device_types), options)
    return repr([part.read(request) for part in _PARTS_OF[keyed]])


def disk_key(
    keyed: Keyed,
    subject: bytes,
    device_types: Iterable[str],
    options: Options | None = None,
    tracing: Mapping[str, str] | None = None,
) -> DiskKey | None:
    """Read the parts of an entry's key. None if the disk cache is not to be used."""
    if torch.compiler.config.force_disable_caches:
        log.debug("no disk cache: force_disable_caches is set")
        return None
    request = KeyInputs(sorted(device_types), options, tracing)
    texts: dict[str, str] = {}
    for part in _PARTS_OF[keyed]:
        value = part.read(request)
        if part.is_local(value):
            log.debug("no disk cache: %s holds code that no other process can name", part.name)
            return None
        texts |= _texts(part.name, value)
    return DiskKey(subject, texts)


def _texts(name: str, value: object) -> dict[str, str]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {f"{name}.{item}": repr(setting) for item, setting in value.items()}
    return {name: repr(value)}


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT_SHOWN:
        return text
    return "#" + hashlib.sha256(text.encode()).hexdigest()[:12]

"""The user's options, checked once and passed down as a value."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

Mode = Literal["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]

_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d{1,20})?)\s*(?:([KMGT])(I?))?B\s*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Options:
    """The options of a compile. Every field is part of the cache key."""

    mode: Mode = "default"
    target: Literal["auto", "llvm", "triton", "interpreter"] = "auto"
    reuse_blocks: bool = True
    freeze: bool = False
    eager_random: bool = False
    check_kernels: bool = False
    # What a forward call may keep for backward: bytes, or a fraction of what it keeps without.
    memory_budget: int | float | None = None
    drop_logits: bool = False

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    @classmethod
    def parse(cls, mode: str | None, options: Mapping[str, object] | None) -> "Options":
        """Check what `torch.compile` was given."""
        given = {"mode": mode or "default", **(options or {})}
        types = {field.name: field.type for field in fields(cls)}
        for name, value in given.items():
            if name not in types:
                known = ", ".join(sorted(types))
                raise ValueError(f"firesteel has no option {name!r}. Its options are: {known}.")
            if name == "memory_budget":
                given[name] = _parse_budget(value)
                continue
            choices = get_args(types[name]) if get_origin(types[name]) else (True, False)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                listed = ", ".join(map(repr, choices))
                raise ValueError(f"firesteel's {name} is one of {listed}, not {value!r}.")
        return cls(**given)  # type: ignore[arg-type]


def _parse_budget(value: object) -> int | float | None:
    if value is None or (type(value) is int and value >= 0):
        return value
    if type(value) is float and 0 < value <= 1:
        return value
    if type(value) is float and value > 1 and value.is_integer():
        return int(value)  # As in 6e9.
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.upper())):
        number, prefix, is_binary = match.groups()
        power = " KMGT".index(prefix or " ")
        return int(float(number) * (1024 if is_binary else 1000) ** power)
    raise ValueError(
        "firesteel's memory_budget is a size such as '6GB' or '512MiB', a whole number of bytes, "
        f"or a fraction above 0 and up to 1, not {value!r}."
    )

"""The user's options, checked once and passed down as a value."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

Mode = Literal["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True, slots=True)
class Options:
    """Every field is part of the cache key."""

    mode: Mode = "default"
    target: Literal["auto", "llvm", "triton", "interpreter"] = "auto"
    reuse_blocks: bool = True
    freeze: bool = False
    eager_random: bool = False
    check_kernels: bool = False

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
            choices = get_args(types[name]) if get_origin(types[name]) else (True, False)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                listed = ", ".join(map(repr, choices))
                raise ValueError(f"firesteel's {name} is one of {listed}, not {value!r}.")
        return cls(**given)  # type: ignore[arg-type]

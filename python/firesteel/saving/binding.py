"""Checks a call's arguments against those that were saved. Kernels trust what passes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._compat.runtime import has_own_dispatch
from .contents import Interface, TensorInput, Varying, describe_tensor
from .structure import plain_parts


class Binding:
    """The tensors and the named sizes of one call."""

    def __init__(self, interface: Interface, gpu: int, reads_key_order: bool) -> None:
        self.tensors: list[tuple[str, Tensor, TensorInput]] = []
        self.sizes: dict[str, int] = {}
        self._sources: dict[str, str] = {}
        self._interface, self._gpu, self._reads_key_order = interface, gpu, reads_key_order

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        interface = self._interface
        if len(args) > len(interface.positional):
            raise TypeError(f"{self._takes()}, but got {len(args)} positional arguments.")
        given = dict(zip(interface.positional, args))
        for name, value in kwargs.items():
            if name in given:
                raise TypeError(f"The saved model got two values for {name}.")
            given[name] = value
        for name, saved in interface.arguments.items():
            if name in given:
                self._match(name, given.pop(name), saved)
            elif not (name in interface.defaults and _is_same(interface.defaults[name], saved)):
                raise TypeError(f"{self._takes()}, but {name} is missing.")
        for name, value in given.items():
            if not (name in interface.defaults and _is_same(value, interface.defaults[name])):
                raise TypeError(f"{self._takes()}, but got {name} too.")
        for allowed in interface.ranges:
            if (size := self.sizes[allowed.name]) not in allowed:
                raise ValueError(
                    f"{self._sources[allowed.name]} makes {allowed.name} {size}, which is outside "
                    f"the saved range: it has to be {allowed}."
                )

    def _takes(self) -> str:
        return f"The saved model takes ({', '.join(self._interface.arguments)})"

    def _match(self, place: str, value: object, saved: object) -> None:
        if isinstance(saved, TensorInput):
            self._match_tensor(place, value, saved)
        elif isinstance(saved, Varying):
            if type(value) is not int:
                raise TypeError(f"{place} has to be an int, not {type(value).__name__}.")
            if not self._solve(place, value, saved):
                raise ValueError(f"{place} has to be {saved}, not {value}{self._known(saved)}.")
        elif isinstance(saved, dict):
            parts = plain_parts(value)
            if not isinstance(parts, dict) or parts.keys() != saved.keys():
                raise TypeError(f"{place} has to be a dict with the keys {list(saved)}.")
            if self._reads_key_order and list(parts) != list(saved):
                raise ValueError(f"{place} has to have its keys in the order {list(saved)}.")
            for key, item in saved.items():
                self._match(f"{place}[{key!r}]", parts[key], item)
        elif isinstance(saved, tuple | list):
            if not isinstance(value, tuple | list) or len(value) != len(saved):
                raise TypeError(f"{place} has to be a {type(saved).__name__} of {len(saved)}.")
            for at, item in enumerate(saved):
                self._match(f"{place}[{at}]", value[at], item)
        elif not _is_same(value, saved):
            shown = "a tensor" if isinstance(value, Tensor) else repr(value)[:100]
            error = ValueError if type(value) is type(saved) else TypeError
            raise error(f"{place} was saved as the constant {saved!r}, and cannot be {shown}.")

    def _match_tensor(self, place: str, value: object, saved: TensorInput) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"{place} has to be a tensor {saved}, not {type(value).__name__}.")
        if not is_plain(value):
            raise TypeError(f"{place} has to be a dense tensor with memory of its own.")
        if value.dtype is not saved.dtype:
            raise TypeError(f"{place} has to have the dtype {saved.dtype}, not {value.dtype}.")
        device = torch.device("cuda", self._gpu) if saved.device_type == "cuda" else None
        if not (value.is_cpu if device is None else value.device == device):
            wanted = device or "cpu"
            raise ValueError(f"{place} has to be on the device {wanted}, not {value.device}.")
        shape = value.shape
        fits, note = len(shape) == len(saved.sizes), ""
        for size, rule in zip(shape, saved.sizes) if fits else ():
            if isinstance(rule, int):
                fits = fits and size == rule
            elif not self._solve(place, size, rule):
                fits, note = False, self._known(rule)
        if not fits:
            found = describe_tensor(value.dtype, tuple(shape), saved.device_type)
            raise ValueError(f"{place} has to have the shape of {saved}, not {found}{note}.")
        self.tensors.append((place, value, saved))

    def _solve(self, place: str, value: int, rule: Varying) -> bool:
        """Learns a named size, and says whether that agrees with what is known."""
        size, rest = divmod(value - rule.offset, rule.scale)
        if rest:
            return False
        self._sources.setdefault(rule.name, place)
        return self.sizes.setdefault(rule.name, size) == size

    def _known(self, rule: Varying) -> str:
        if rule.name not in self.sizes:
            return ""
        return f": {self._sources[rule.name]} makes {rule.name} {self.sizes[rule.name]}"


def is_plain(tensor: Tensor) -> bool:
    """Says whether a tensor's elements lie in memory as its strides say."""
    return tensor.layout is torch.strided and not (
        tensor.is_nested or tensor.is_quantized or has_own_dispatch(tensor)
    )


def _is_same(value: object, constant: object) -> bool:
    if type(value) is not type(constant):
        return False
    if isinstance(value, torch.device) and isinstance(constant, torch.device):
        return value.type == constant.type
    # Their texts tell the zeros apart, and make a NaN equal to itself.
    return repr(value) == repr(constant) if isinstance(value, float) else value == constant

from collections.abc import Callable
from typing import Self, final

__all__ = ["Snapshot"]

@final
class Snapshot:
    """The class and the pointers of an object, and of some that it leads to."""

    def __new__(
        cls,
        root: object,
        wanted: set[int],
        value_types: tuple[type, ...],
        tensor_type: type,
        check_of_tensors: Callable[..., Callable[..., bool]],
        direct: tuple[int, int, list[type]] | None,
    ) -> Self:
        """Looks into tuples, and into the objects whose `id` is wanted, as far as these reach.

        It keeps only instances of `value_types` alive. The tensors among its objects
        are given to `check_of_tensors` now, and later to what that returns.
        """

    def holds_for(self, root: object) -> bool: ...
    def lacks(self, object: object) -> bool:
        """Whether it is none of the objects that were looked into, while the snapshot holds."""

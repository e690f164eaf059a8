"""What launchers call to compare sizes that tracing left unrelated."""

import builtins


def require_order(numbers: tuple[int, ...], error: str, message: str) -> None:
    if sorted(numbers) != list(numbers):
        raise getattr(builtins, error)(message)

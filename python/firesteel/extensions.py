"""What users have added to the compiler."""


def fingerprint() -> str | None:
    """Goes into every cache key. None when an addition cannot be told apart across processes."""
    return ""

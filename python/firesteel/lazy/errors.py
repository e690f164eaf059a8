"""Why a call is not recorded, or a manifest not loaded."""


class Unrecordable(Exception):
    """The call has to run eagerly. The message is the reason that `metrics()` gives."""


class Rejected(Unrecordable):
    """The call looks wrong. If eager agrees, its error is the one to raise."""


class ManifestError(ValueError):
    """A manifest is wrong. The message lists every problem with its file, line and entry."""

"""The errors that firesteel raises."""


class CompileError(RuntimeError):
    """A graph cannot be compiled. The message names the op and the user's line."""

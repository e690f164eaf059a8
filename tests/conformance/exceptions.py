"""The cases that firesteel fails and `aot_eager` passes. One that starts to pass fails the sweep."""

from fnmatch import fnmatchcase

# A pattern of cases, and why each of them fails.
EXCEPTIONS = {}


def reason_for(case):
    return next((why for pattern, why in EXCEPTIONS.items() if fnmatchcase(case, pattern)), None)

"""Telling the user's code from the libraries that it calls."""

import os

import torch

# The last is how FX names the code that it generates.
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<eval_with_key>",
)


def is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES)

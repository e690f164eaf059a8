"""Which gradients of a block's outputs each result of its backward comes from."""

from typing import NamedTuple

import torch

# A set of outputs is a number with one bit for each. This one has them all, and more.
ALWAYS = -1


class Reach(NamedTuple):
    output_count: int
    results: tuple[int, ...]
    # Backward's last inputs. Each says whether any of these outputs has a gradient.
    gates: tuple[tuple[int, torch.device], ...]

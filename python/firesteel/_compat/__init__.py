"""Every use of a private torch API, and every difference between torch versions, by topic."""

import torch

from .versions import check_torch_version

# Every way in passes here before it touches a private API.
check_torch_version(torch.__version__)

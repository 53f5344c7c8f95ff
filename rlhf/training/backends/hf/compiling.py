"""The one way in which passes are compiled."""

from collections.abc import Callable
from typing import Any

import torch


def for_all_lengths(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile once for inputs of any length.

    Inductor's mixed-order reductions are off, since each holds only for a range of lengths.
    """
    return torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})

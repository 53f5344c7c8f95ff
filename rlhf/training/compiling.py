"""The one way in which passes are compiled."""

from collections.abc import Callable
from typing import Any

import torch


def for_all_lengths(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mixed-order reductions hold for a range of lengths, so a short batch would compile again."""
    return torch.compile(function, dynamic=True, options={"triton.mix_order_reduction": False})

"""What a model is and needs, from its config and its code; and how its checkpoint names things."""

from rlhf.models.shape import Experts, Shape
from rlhf.models.source import DTYPES, Source

__all__ = ["DTYPES", "Experts", "Shape", "Source"]

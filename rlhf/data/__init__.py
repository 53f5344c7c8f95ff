"""Files -> prompts, in a resumable order."""

from rlhf.data.order import locate
from rlhf.data.prompts import Data, Prompts, load
from rlhf.data.render import Renderer

__all__ = ["Data", "Prompts", "Renderer", "load", "locate"]

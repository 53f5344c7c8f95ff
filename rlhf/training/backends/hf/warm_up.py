"""Compiles a trainer's passes while the engines start, so that the first step need not."""

import numpy as np

from rlhf.models import Shape
from rlhf.training.backends import BackendSetup
from rlhf.training.backends.hf import inputs

PROMPT, LENGTH = 8, 256


def applies(setup: BackendSetup, shape: Shape) -> bool:
    """An engine that sizes its cache from the free memory would be misled by the pass's."""
    plan, given = setup.plan, setup.config.rollout.engine_args
    if not plan.compile or plan.memory.sleep or not shape.plain:
        return False
    sized = bool(given.get("kv_cache_memory_bytes", True))
    return plan.engine == "transformers" or (plan.engine == "vllm" and sized)


def rows(tokens: int, shape: Shape) -> list[inputs.Row]:
    """A full micro-batch, since the compiler tunes its kernels for the first size that it sees.

    Their number is odd: a size that equals one of the model's would be compiled as always equal.
    """
    length = max(min(LENGTH, tokens), 2 * PROMPT)
    size = max(tokens // length - 1, 0) | 1, length
    drawn = np.random.default_rng(0).integers(shape.vocabulary, size=size)
    return [inputs.Row(ids, np.arange(length) >= PROMPT, PROMPT) for ids in drawn]

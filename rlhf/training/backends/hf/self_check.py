"""Proves at start-up that the fast pass gives what the model's own forward pass gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rlhf.errors import RunError
from rlhf.training.backends.hf import inputs
from rlhf.training.backends.hf.network import Network

TOLERANCE = {"fp32": 1e-3, "bf16": 0.3}
"""Mean absolute difference at temperature 1. Samples that see each other differ by about 2."""


@torch.no_grad()
def choose_packing(
    network: Network, run: Callable[..., Any], device: torch.device, dtype: str, group: Any
) -> str | None:
    """Leave the network packed if that is right for this model. If it is not, say why."""
    rows = _rows(network.model.config.get_text_config().vocab_size)
    padded, tolerance = inputs.padded(rows, device), TOLERANCE[dtype] / network.temperature
    (expected,) = run(padded, True)
    if (error := _error(run(padded)[0], expected)) > tolerance:
        raise RunError(
            f"this model changes its logits after the output layer (log-probs differ by "
            f"{error:.2g}), as with a soft cap or a scale, which is not supported"
        )
    network.use_packing(True)
    try:
        error = _error(run(inputs.packed(rows, device, group))[0], expected)
        reason = f"a packed pass differs by {error:.2g}" if error > tolerance else None
    except (NotImplementedError, TypeError) as refusal:
        reason = str(refusal)
    if reason and group is not None:
        raise RunError(f"actor.sequence_parallel needs a model that can be packed, but {reason}")
    network.use_packing(reason is None)
    return reason


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The worst of all ranks, so that they decide alike."""
    error = (found - expected).abs().mean().nan_to_num(torch.inf)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    return float(error)


def _rows(vocabulary: int) -> list[inputs.Row]:
    """Two replies to one prompt and one to another."""
    rng = np.random.default_rng(0)
    first, second = rng.integers(vocabulary, size=5), rng.integers(vocabulary, size=3)
    rows = []
    for prompt, length in ((first, 7), (first, 4), (second, 6)):
        ids = np.concatenate([prompt, rng.integers(vocabulary, size=length)])
        rows.append(inputs.Row(ids, np.arange(len(ids)) >= len(prompt), len(prompt)))
    return rows

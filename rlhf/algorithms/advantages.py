"""From rewards to advantages. Tool output is never seen here: it takes no discount step."""

from collections.abc import Callable

import torch
from torch import Tensor

GroupEstimator = Callable[[Tensor], Tensor]
"""Maps one group's float64 rewards to one advantage a sample."""
OverRanks = Callable[[Tensor], Tensor]
"""Sums a tensor over the ranks that share a step's samples."""


def dr_grpo(rewards: Tensor) -> Tensor:
    """The reward less the group's mean. A group of one has no baseline."""
    if len(rewards) == 1:
        return rewards
    shifted = rewards - rewards[0]  # Equal rewards become exact zeros, not rounding noise.
    return shifted - shifted.mean()


def grpo(rewards: Tensor) -> Tensor:
    return dr_grpo(rewards) / ((rewards.std() if len(rewards) > 1 else 1) + 1e-6)


def rloo(rewards: Tensor) -> Tensor:
    """The reward less the mean of the others."""
    return dr_grpo(rewards) * len(rewards) / max(len(rewards) - 1, 1)


BY_GROUP: dict[str, GroupEstimator] = {"grpo": grpo, "dr_grpo": dr_grpo, "rloo": rloo}
BY_TOKEN = ("gae", "reinforce_pp")


def discounted(rewards: Tensor, discount: float) -> Tensor:
    """For each token of one sequence, the discounted sum of the rewards from there on."""
    sums, reach = rewards.clone(), 1
    while reach < len(sums):  # Each pass doubles how far the sums look ahead.
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    return sums


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns of one sequence, with no bootstrap after its last token."""
    following = torch.cat([values[1:], torch.zeros_like(values[:1])])
    advantages = discounted(rewards + gamma * following - values, gamma * lam)
    return advantages, advantages + values


def whiten(sequences: list[Tensor], over_ranks: OverRanks = lambda own: own) -> list[Tensor]:
    """Zero mean and unit (unbiased) variance over all tokens, of this rank and the others."""
    flat = torch.cat([*sequences, torch.zeros(0, dtype=torch.float64)])
    count, total = over_ranks(torch.stack([flat.new_tensor(len(flat)), flat.sum()]))
    if count < 2:
        return [torch.zeros_like(sequence) for sequence in sequences]
    mean = total / count
    scale = (over_ranks((flat - mean).square().sum()) / (count - 1) + 1e-8).rsqrt()
    return [(sequence - mean) * scale for sequence in sequences]


def overlong_penalty(length: int, limit: int, buffer: int, factor: float) -> float:
    """DAPO's term for the reward: 0 up to `limit - buffer`, then down to `-factor` at `limit`."""
    return -factor * max(0, length - (limit - buffer)) / buffer if buffer else 0.0

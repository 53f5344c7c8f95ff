"""The whole loss of a micro-batch, summed, with the sums behind its metrics."""

import torch
from torch import Tensor

from rlhf.algorithms import kl, losses
from rlhf.algorithms.algorithm import Algorithm
from rlhf.errors import RunError

Sums = dict[str, Tensor]
"""`loss` is to be divided by the update's denominator, the rest by its live tokens."""


def actor_objective(
    algorithm: Algorithm, logprobs: Tensor, entropy: Tensor, data: dict[str, Tensor], coef: float
) -> Sums:
    """`data` holds the `PerLiveToken` fields, `sequence` and `sample_live`. `coef` weighs KL."""
    config, sequence = algorithm.config, data["sequence"]
    old = data.get("old_logprobs", logprobs.detach())
    given = algorithm.loss(losses.Tokens(logprobs, old, data["advantages"], sequence, config))
    per_token, clipped = given if isinstance(given, tuple) else (given, torch.zeros_like(old))
    if not isinstance(per_token, Tensor) or per_token.shape != logprobs.shape:
        raise RunError(f"algorithm.loss={config.loss} must give a tensor with one loss a token")
    if config.importance_cap is not None:
        per_token = per_token * losses.importance_weights(
            old, data["rollout_logprobs"], sequence, config.importance_cap, config.importance_level
        )
    if config.entropy_coef:
        per_token = per_token - config.entropy_coef * entropy
    metrics = {
        "entropy": entropy,
        "clip_fraction": clipped,
        "approx_kl": (old - logprobs).clamp(-20, 20),
        "logprob_gap": (old - data["rollout_logprobs"]).abs(),
    }
    if algorithm.needs_reference:
        policy = logprobs if algorithm.kl_in_loss else old
        metrics["kl"] = kl.ESTIMATORS[config.kl_estimator](policy - data["reference_logprobs"])
    if algorithm.kl_in_loss:
        per_token = per_token + coef * metrics["kl"]
    sums = {name: values.detach().sum() for name, values in metrics.items()}
    return sums | {"loss": losses.total(per_token, data["sample_live"], config.aggregation)}


def critic_objective(
    values: Tensor, data: dict[str, Tensor], clip: float | None, aggregation: str
) -> Sums:
    per_token, clipped = losses.value_loss(values, data["old_values"], data["returns"], clip)
    return {
        "loss": losses.total(per_token, data["sample_live"], aggregation),
        "clip_fraction": clipped.sum(),
    }

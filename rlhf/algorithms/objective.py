"""The whole loss of a micro-batch, summed, with the sums behind its metrics."""

import torch
from torch import Tensor

from rlhf.algorithms import kl, losses
from rlhf.algorithms.algorithm import Algorithm
from rlhf.errors import InputError, RunError

Sums = dict[str, Tensor]
"""Those in `LIKE_LOSS` are to be divided by the update's denominator, others by its live tokens."""
LIKE_LOSS = ("loss", "accuracy", "margin", "chosen_reward")


def actor_objective(
    algorithm: Algorithm,
    logprobs: Tensor,
    entropy: Tensor | None,
    data: dict[str, Tensor],
    coef: float,
) -> Sums:
    """`data` holds the `PerLiveToken` fields, `sequence` and `sample_live`. `coef` weighs KL."""
    config, sequence, advantages = algorithm.config, data["sequence"], data["advantages"]
    old, metrics = data.get("old_logprobs", logprobs.detach()), {}
    if config.kl_coef:
        policy = logprobs if algorithm.kl_in_loss else old
        metrics["kl"] = kl.ESTIMATORS[config.kl_estimator](policy - data["reference_logprobs"])
    if algorithm.kl_in_advantage:
        advantages = advantages - coef * metrics["kl"]
    optional = data if entropy is None else data | {"entropy": entropy}
    tokens = losses.Tokens(logprobs, old, advantages, sequence, config, optional)
    given = algorithm.loss(tokens)
    per_token, clipped = given if isinstance(given, tuple) else (given, torch.zeros_like(old))
    if not isinstance(per_token, Tensor) or per_token.shape != logprobs.shape:
        raise RunError(f"algorithm.loss={config.loss} must give a tensor with one loss a token")
    if config.importance_cap is not None:
        per_token = per_token * losses.importance_weights(
            old, data["rollout_logprobs"], sequence, config.importance_cap, config.importance_level
        )
    if config.entropy_coef:
        per_token = per_token - config.entropy_coef * tokens.entropy
    if algorithm.kl_in_loss:
        per_token = per_token + coef * metrics["kl"]
    if algorithm.paired:
        chosen, rejected = losses.pair_rewards(tokens)
        metrics = {"accuracy": chosen > rejected, "margin": chosen - rejected}
        metrics["chosen_reward"] = chosen
        metrics = {name: values / data["sample_live"].double() for name, values in metrics.items()}
    elif not algorithm.supervised:
        metrics |= {
            "entropy": tokens.entropy,
            "clip_fraction": clipped,
            "approx_kl": (old - logprobs).clamp(-20, 20),
            "logprob_gap": (old - data["rollout_logprobs"]).abs(),
        }
    sums = {name: values.detach().sum() for name, values in metrics.items()}
    return sums | {"loss": losses.total(per_token, data["sample_live"], config.aggregation)}


def try_loss(algorithm: Algorithm) -> None:
    """Call the user's loss once, on two made-up replies."""
    logprobs = torch.linspace(-2, -1, 6, requires_grad=True)
    sequence = torch.arange(6) // 3
    data = {name: logprobs.detach() - 0.01 for name in algorithm.loss_inputs}
    data |= {"sequence": sequence, "advantages": 1.0 - 2 * sequence, "sample_live": torch.ones(6)}
    entropy = None if algorithm.config.name == "reward_model" else -logprobs
    try:
        actor_objective(algorithm, logprobs, entropy, data, 0.0)["loss"].backward()
    except Exception as error:
        raise InputError(
            f"algorithm.loss={algorithm.config.loss} fails on a trial: "
            f"{type(error).__name__}: {error}"
        ) from error


def critic_objective(
    values: Tensor, data: dict[str, Tensor], clip: float | None, aggregation: str
) -> Sums:
    per_token, clipped = losses.value_loss(values, data["old_values"], data["returns"], clip)
    return {
        "loss": losses.total(per_token, data["sample_live"], aggregation),
        "clip_fraction": clipped.sum(),
    }

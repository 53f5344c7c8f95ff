"""KL estimators, as functions of `logprobs - reference_logprobs`, and the adaptive coefficient."""

from collections.abc import Callable

from torch import Tensor


def k1(difference: Tensor) -> Tensor:
    """Unbiased, but its gradient is zero on average: use it in the reward."""
    return difference


def k2(difference: Tensor) -> Tensor:
    """Its expected gradient is that of KL(policy, reference)."""
    return difference.square() / 2


def k3(difference: Tensor) -> Tensor:
    """Unbiased for KL(policy, reference); its expected gradient is that of the forward KL."""
    bounded = difference.clamp(-20, 20)
    return ((-bounded).exp() + bounded - 1).clamp(max=10)


ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {"k1": k1, "k2": k2, "k3": k3}


def adapt(coefficient: float, kl: float, target: float, samples: int, horizon: int) -> float:
    """Move the coefficient towards the one that would hold `kl` at `target`."""
    return coefficient * (1 + min(max(kl / target - 1, -0.2), 0.2) * samples / horizon)

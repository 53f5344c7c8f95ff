"""Reward functions and servers, called in processes of their own."""

from rlhf.rewards.pool import Attempt, RewardPool, Score, check
from rlhf.rewards.specs import files

__all__ = ["Attempt", "RewardPool", "Score", "check", "files"]

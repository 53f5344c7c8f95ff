"""Reward functions and servers, called in processes of their own."""

from rlhf.rewards.pool import Attempt, RewardPool, Score, check
from rlhf.rewards.specs import answer_check, files

__all__ = ["Attempt", "RewardPool", "Score", "answer_check", "check", "files"]

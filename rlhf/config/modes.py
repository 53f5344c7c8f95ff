"""What kind of run a config asks for."""

from rlhf.config.schema import Config, RunConfig

PAIRED = ("dpo", "reward_model")
"""The algorithms that learn from a chosen and a rejected reply."""
SUPERVISED = ("sft", *PAIRED)
"""Those whose replies are in the data."""


def only_evaluates(config: Config) -> bool:
    """Whether the run takes no step. A user's own loop may train even with no steps."""
    run = config.run
    return not run.steps and config.data.epochs is None and run.loop == RunConfig().loop


def needs_trainer(config: Config) -> bool:
    """A held-out loss or KL is the trainer's to compute."""
    return not only_evaluates(config) or config.algorithm.name in (*SUPERVISED, "distill")


def needs_engines(config: Config) -> bool:
    return config.algorithm.name not in SUPERVISED and config.rollout.replay is None


def has_reward(config: Config) -> bool:
    return bool(config.reward.function or config.reward.model or config.rollout.gives_reward)

"""What kind of run a config asks for."""

from rlhf.config.schema import Config, RunConfig


def only_evaluates(config: Config) -> bool:
    """Whether the run needs no trainer. A user's own loop may call on one even with no steps."""
    run = config.run
    return not run.steps and config.data.epochs is None and run.loop == RunConfig().loop

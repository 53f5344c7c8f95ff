"""TensorBoard, Weights & Biases and MLflow. Each library is imported only when asked for."""

from importlib.util import find_spec

from rlhf.errors import InputError

LOGGERS = ("tensorboard", "wandb", "mlflow")


def check_loggers(names: list[str]) -> None:
    for name in names:
        if name not in LOGGERS:
            raise InputError(f"run.loggers: {name!r} is unknown. Choose from {', '.join(LOGGERS)}.")
        if find_spec(name) is None:
            raise InputError(
                f"run.loggers: {name} is not installed. Install the extra, "
                f"with pip install '.[{name}]' in the rlhf checkout, or take it off the list."
            )

"""The keys for data and rewards."""

from dataclasses import dataclass
from typing import Any

from rlhf.config.keys import key


@dataclass
class DataConfig:
    train: Any = key(None, "A file or a list of files. Null runs the quick-start task")
    val: Any = key(None, "Held-out rows for evaluation, given like data.train")
    prompt_key: str | None = key(None, "The prompt's column. Null looks for the usual names")
    answer_key: str | None = key(None, "The answer's column. Null looks for the usual names")
    prompts_per_step: int = key(64, "Prompts a step, over all ranks", at_least=1)
    max_prompt_tokens: int = key(1024, "The limit for a rendered prompt", at_least=1)


@dataclass
class RewardConfig:
    function: Any = key("exact", "exact, gsm8k, file.py:name or module:name")
    timeout_s: float = key(60.0, "The limit for one call", above=0)
    on_error: str = key(
        "stop", "skip leaves a sample that cannot be scored out", choices=("stop", "skip")
    )

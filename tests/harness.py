"""Runs the real entry point in this process, with a tiny model and the tests' Ray cluster."""

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from rlhf.train import main

PLUGINS = Path(__file__).parent / "plugins"
REWARD = f"{PLUGINS}/rewards.py:varied"
QUESTIONS = ["Hi", "What is 2 + 2?", "Name a colour, please.", "Why?", "Count to ten", "A b c", "?"]


@dataclass
class Result:
    status: int
    output: str
    folder: Path

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def steps(self):
        return [row for row in self.metrics if row["step"]]

    def samples(self, step):
        return read_lines(self.folder / "samples" / f"step-{step}.jsonl")

    @property
    def weights(self):
        return load_file(self.folder / "model" / "model.safetensors")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def write_prompts(path):
    rows = [{"prompt": question, "answer": str(row)} for row, question in enumerate(QUESTIONS)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def small_run(model, prompts):
    """Overrides for a run of a few seconds. Later overrides win."""
    return [
        f"model.path={model}",
        f"data.train={prompts}",
        f"reward.function={REWARD}",
        "data.prompts_per_step=3",
        "data.max_prompt_tokens=128",
        "rollout.samples_per_prompt=4",
        "rollout.max_new_tokens=12",
        "algorithm.kl_coef=0",
        "actor.lr=1e-3",
        "run.steps=2",
        "run.stall_s=240",
    ]


def long_prompts(folder, model, *lengths):
    """Overrides for one step on prompts of so many characters, which records the actor's passes."""
    rows = [{"prompt": (QUESTIONS[number] * n)[:n]} for number, n in enumerate(lengths)]
    (folder / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [
        f"model.path={model}",
        f"data.train={folder / 'long.jsonl'}",
        f"data.prompts_per_step={len(lengths)}",
        f"data.max_prompt_tokens={max(lengths) + 30}",
        "rollout.samples_per_prompt=16",
        "rollout.max_new_tokens=24",
        "algorithm.kl_coef=0.1",
        f"run.loop={PLUGINS}/recording.py:passes",
        "run.steps=1",
    ]


def train(folder, *overrides, expect=0):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        status = main([f"run.dir={folder}", *overrides])
    assert status == expect, printed.getvalue()
    return Result(status, printed.getvalue(), Path(folder))

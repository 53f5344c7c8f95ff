"""Times a training step on one GPU, through `python -m rlhf.train`, and optionally TRL's.

A step runs from the end of one step to the end of the next, so the first is never timed.
The peak of memory is the whole GPU's, from the start of the run.
"""

import argparse
import contextlib
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

HERE = Path(__file__).resolve().parent
MEMORY = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits --id=0 --loop-ms=200"
COMPUTING = {"generate", "annotate", "annotate_as_base", "advantages", "learn", "step"}


@dataclass
class Workload:
    """How a workload differs from workload.yaml."""

    mean_reply: int = 400
    questions: int = 1
    """GSM8K questions in one prompt."""
    overrides: str = ""


WORKLOADS = {
    "standard": Workload(),
    "reasoning": Workload(2000, 1, "data.prompts_per_step=32 rollout.max_new_tokens=8192"),
    "long-prompts": Workload(
        400,
        32,
        "data.max_prompt_tokens=4096 rollout.samples_per_prompt=16 rollout.max_new_tokens=32",
    ),
    "documents": Workload(
        100_000,
        132,
        "data.prompts_per_step=32 data.max_prompt_tokens=8704 rollout.samples_per_prompt=32 "
        "rollout.max_new_tokens=200",
    ),
}


def join_questions(source, count, out):
    """Each row starts at another question, so that no two prompts share a prefix."""
    questions = [row["question"] for row in read(Path(source))]
    texts = [" ".join((questions * 2)[row : row + count]) for row in range(len(questions))]
    out.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts[:1024]))
    return out


def measure(name, command, folder):
    """Runs a trainer that prints a line starting "step N/" after each step."""
    began, ends = time.perf_counter(), []
    with tempfile.TemporaryFile("w+") as readings:
        with contextlib.ExitStack() as stack:
            watcher = subprocess.Popen(MEMORY.split(), stdout=readings)
            stack.callback(watcher.wait)
            stack.callback(watcher.terminate)
            trainer = stack.enter_context(subprocess.Popen(command, stdout=PIPE, text=True))
            for line in trainer.stdout:
                if re.match(r"step +[1-9]\d*/", line):
                    ends.append(time.perf_counter())
                print(line[:200].rstrip(), file=sys.stderr, flush=True)
        if trainer.returncode:
            return {"name": name, "failed": trainer.returncode}
        readings.seek(0)
        peak = max(map(int, readings.read().split())) / 1024
    rows = read(folder / "metrics.jsonl")
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
    tokens = rows[-1]["tokens/total"] - rows[0]["tokens/total"]
    result = {
        "name": name,
        "seconds_a_step": round(statistics.median(seconds), 2),
        "each": [round(s, 2) for s in seconds],
        "tokens_a_second": round(tokens / sum(seconds)),
        "peak_gib": round(peak, 1),
        "first_step_ends": round(ends[0] - began),
    }
    return result | details(folder) if name == "rlhf" else result


def details(folder):
    """From the run's own records. Orchestration is all that is not computing, the sync included."""
    steps = read(folder / "timeline.jsonl")
    ends = [max(end for *_, end in step["spans"]) for step in steps]
    generating, idle = [], []
    for step, (start, end) in zip(steps[1:], itertools.pairwise(ends), strict=True):
        busy, reached = 0, start
        for opened, closed in sorted(span[2:] for span in step["spans"] if span[1] in COMPUTING):
            busy += max(closed - max(opened, reached), 0)
            reached = max(reached, closed)
        idle.append(1 - busy / (end - start))
        generating.append(max(span[3] for span in step["spans"] if span[1] == "generate") - start)
    rows = read(folder / "metrics.jsonl")
    syncs = [row["time/sync"] for row in rows[1:]]
    (bundle,) = json.loads((folder / "plan.json").read_text())["bundles"]
    return {
        "estimated_gib": bundle["estimated_gib"],
        "torch_gib": {k[7:-4]: round(v, 1) for k, v in rows[-1].items() if k.startswith("memory/")},
        "last_reply_after": round(statistics.median(generating), 2),
        "sync_seconds": round(statistics.median(syncs), 3),
        "orchestration": f"{statistics.median(idle):.1%}",
    }


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="GSM8K's training set as JSON Lines")
    parser.add_argument("overrides", nargs="*", help="for rlhf.train, such as algorithm=ppo")
    parser.add_argument("--workload", choices=list(WORKLOADS), default="standard")
    parser.add_argument("--shape", choices=["0.5b", "1.5b", "7b", "experts"], default="1.5b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    parser.add_argument(
        "--trl",
        action="append",
        default=[],
        help="a TRL setting to try, such as 32,liger,recompute",
    )
    parser.add_argument("--trl-steps", type=int, default=4)
    given = parser.parse_intermixed_args()
    if min(given.steps, given.trl_steps) < 2:
        parser.error("the first step is not timed, so two or more are needed")
    if given.trl and given.workload != "standard":
        parser.error("--trl runs the standard workload only")
    workload = WORKLOADS[given.workload]
    model = given.out / f"model-{given.shape}-{workload.mean_reply}"
    if not model.exists():
        make = [
            HERE / "make_model.py",
            given.shape,
            given.tokenizer,
            model,
            str(workload.mean_reply),
        ]
        subprocess.run([sys.executable, *make], check=True)
    folder = Path(tempfile.mkdtemp(prefix="rlhf-", dir=given.out))
    data = given.data
    if workload.questions > 1:
        data = join_questions(data, workload.questions, given.out / f"{given.workload}.jsonl")
    keys = {"recipe": HERE / "workload.yaml", "model.path": model, "data.train": data}
    keys |= {"run.steps": given.steps, "run.dir": folder, "cluster.gpus": 1}
    overrides = [f"{key}={value}" for key, value in keys.items()]
    overrides += [*workload.overrides.split(), *given.overrides]
    ours = measure("rlhf", [sys.executable, "-m", "rlhf.train", *overrides], folder)
    print(json.dumps(ours), flush=True)
    peers = []
    for setting in given.trl:
        folder = Path(tempfile.mkdtemp(prefix="trl-", dir=given.out))
        command = [HERE / "trl_step.py", model, given.data, str(given.trl_steps), folder, setting]
        peers.append(measure(f"trl {setting}", [sys.executable, *command], folder))
        print(json.dumps(peers[-1]), flush=True)
    if "failed" in ours:
        sys.exit(1)
    if times := [peer["seconds_a_step"] for peer in peers if "failed" not in peer]:
        print(f"{min(times) / ours['seconds_a_step']:.2f} times the speed of TRL's best setting")


if __name__ == "__main__":
    main()

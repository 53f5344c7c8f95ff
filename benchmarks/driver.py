"""What a step costs the driver, at 1,600 and 16,000 samples of 8,000 tokens. CPUs are enough.

Usage: python benchmarks/driver.py MODEL [key=value ...]

The driver, Ray, the payloads and the sync are real. The workers hold a tiny MODEL, but make up
their samples and compute nothing.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rlhf.runtime import connect

connect.prepare(None)

import numpy as np  # noqa: E402

from rlhf.launch import start  # noqa: E402
from rlhf.payloads import fetch  # noqa: E402
from rlhf.rollout import replica  # noqa: E402
from rlhf.samples import Sample  # noqa: E402
from rlhf.train import main  # noqa: E402
from rlhf.training import roles  # noqa: E402

GROUP, PROMPT, REPLY, STEPS = 16, 1000, 7000, 4


class Replica(replica.Replica):
    async def _group(self, request):
        headers = [
            Sample(request.group, i, PROMPT, REPLY, REPLY, i % 2, "stop", self.version)
            for i in range(request.samples)
        ]
        return headers, {sample.id: self._payload() for sample in headers}

    def _payload(self):
        return {
            "ids": np.ones(PROMPT + REPLY, np.int32),
            "mask": np.arange(PROMPT + REPLY) >= PROMPT,
            "rollout_logprobs": np.zeros(REPLY, np.float32),
            "prompt": "word" * PROMPT,
            "completion": "word" * REPLY,
        }


class Reference(roles.Reference):
    def annotate(self, share, field):
        samples = [sample for micro_batch in share for sample in micro_batch]
        fetch(samples)
        return None, {sample.id: {field: np.zeros(sample.live, np.float32)} for sample in samples}


class Actor(roles.Actor):
    def learn(self, share, kl_coef, backward):
        for micro_batch in share:
            fetch(micro_batch)

    def step(self, lr, denominator):
        self.updates += 1
        return {"grad_norm": 0.0}


def measured(run):
    """The standard loop. A step's row has the CPU time of the whole step before it."""
    last = time.process_time()
    for step in run.steps():
        now = time.process_time()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        run.log({"driver/cpu": now - last, "driver/gib": peak})
        last = now
        for batch in run.rollout.batches(step):
            run.learn(run.advantages(run.annotate(batch)))
        run.update()
        run.sync()


def train(samples, folder, model, *overrides):
    here = Path(__file__).resolve().parent
    model = Path(model).resolve()
    os.chdir(here)  # Workers import this file from the driver's folder.
    start.WORKERS.update(
        actor="driver:Actor", reference="driver:Reference", rollout="driver:Replica"
    )
    keys = {"model.path": model, "run.dir": folder, "run.steps": STEPS, "run.keep_checkpoints": 0}
    keys |= {"run.loop": "driver:measured", "data.val": "null", "algorithm.kl_coef": 0.001}
    keys |= {"data.prompts_per_step": int(samples) // GROUP, "rollout.samples_per_prompt": GROUP}
    keys |= {"placement": "split", "actor.ranks": 2, "actor.micro_batch_tokens": 16384}
    return main([*(f"{key}={value}" for key, value in keys.items()), *overrides])


def cost(samples, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--train", str(samples), folder, *arguments]
        subprocess.run(command, stdout=sys.stderr, check=True)
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return statistics.median(row["driver/cpu"] for row in rows[1:]), rows[-1]["driver/gib"]


if __name__ == "__main__":
    if sys.argv[1] == "--train":
        sys.exit(train(*sys.argv[2:]))
    for samples in (1600, 16000):
        seconds, gib = cost(samples, *sys.argv[1:])
        print(f"{samples} samples: {seconds:.2f} s of driver CPU a step, {gib:.2f} GiB", flush=True)

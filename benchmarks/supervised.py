"""Times SFT or DPO through `python -m rlhf.train`, and TRL's trainer on the same rows.

A row is a GSM8K question with its solution; DPO rejects the next row's. The first step is not
timed. Both count a pair's prompt twice.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LONGEST = 1024


def write_rows(source, algorithm, path):
    rows = [json.loads(line) for line in Path(source).read_text().splitlines()]
    names = ["completion"] if algorithm == "sft" else ["chosen", "rejected"]
    with path.open("w") as file:
        for number, row in enumerate(rows):
            written = {"prompt": [{"role": "user", "content": row["question"]}]}
            for shift, name in enumerate(names):
                reply = rows[(number + shift) % len(rows)]["answer"]
                written[name] = [{"role": "assistant", "content": reply}]
            print(json.dumps(written), file=file)


def measure(name, command, folder):
    """Runs a trainer that prints a line starting "step N/" after each step."""
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as trainer:
        ends = [time.perf_counter() for line in trainer.stdout if re.match(r"step +[1-9]", line)]
    if trainer.returncode:
        return {"name": name, "failed": trainer.returncode}
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    first, last = (json.loads(lines[index])["tokens/total"] for index in (0, -1))
    seconds = ends[-1] - ends[0]
    return {
        "name": name,
        "tokens": last - first,
        "tokens_a_second": round((last - first) / seconds),
    }


def train_with_trl(given, rows, folder):
    import torch
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    class Record(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:  # Reading it has waited for the GPU.
                print(f"step {state.global_step}/{state.max_steps}", flush=True)
                with (folder / "metrics.jsonl").open("a") as file:
                    print(json.dumps({"tokens/total": logs["num_tokens"]}), file=file)

    size, *options = given.trl[0].split(",")
    kind, gpu = given.algorithm.upper(), torch.cuda.is_available()
    config = getattr(trl, f"{kind}Config")(
        output_dir=folder,
        max_steps=given.steps,
        max_length=LONGEST,
        per_device_train_batch_size=int(size),
        gradient_accumulation_steps=given.rows // int(size),
        bf16=gpu,
        use_cpu=not gpu,
        gradient_checkpointing="recompute" in options,
        use_liger_kernel="liger" in options,
        torch_compile="compile" in options,
        padding_free="padding_free" in options,
        model_init_kwargs={"attn_implementation": given.attention},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list([json.loads(line) for line in rows.read_text().splitlines()])
    trainer = getattr(trl, f"{kind}Trainer")
    trainer(given.model, args=config, train_dataset=dataset, callbacks=[Record()]).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["sft", "dpo"])
    parser.add_argument("model", help="such as make_model.py's 1.5b")
    parser.add_argument("data", help="GSM8K's training set as JSON Lines")
    parser.add_argument("overrides", nargs="*", help="for rlhf.train")
    parser.add_argument("--rows", type=int, default=512, help="a step")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--trl",
        action="append",
        default=[],
        help="a TRL setting to try: MICRO_BATCH[,liger][,recompute][,compile][,padding_free]",
    )
    parser.add_argument("--attention", default="sdpa", help="TRL's; padding_free needs a flash one")
    parser.add_argument("--as-trl", type=Path, nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_intermixed_args()
    if given.as_trl:
        return train_with_trl(given, *given.as_trl)
    if given.steps < 2:
        parser.error("the first step is not timed, so two or more are needed")
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(given.data, given.algorithm, rows := Path(scratch, "rows.jsonl"))
        keys = {"algorithm": given.algorithm, "model.path": given.model, "data.train": rows}
        keys |= {"data.prompts_per_step": given.rows, "data.max_prompt_tokens": LONGEST}
        keys |= {"data.overlong": "cut_right", "run.steps": given.steps, "actor.ranks": 1}
        keys |= {"run.keep_checkpoints": 0, "run.dir": (folder := Path(scratch, "rlhf"))}
        command = ["-m", "rlhf.train", *(f"{key}={value}" for key, value in keys.items())]
        results = [measure("rlhf", [*command, *given.overrides], folder)]
        for setting in given.trl:
            command = [__file__, given.algorithm, given.model, given.data, f"--trl={setting}"]
            command += [f"--{name}={vars(given)[name]}" for name in ("rows", "steps", "attention")]
            folder = Path(tempfile.mkdtemp(dir=scratch))
            results.append(measure(f"trl {setting}", [*command, "--as-trl", rows, folder], folder))
    print(*map(json.dumps, results), sep="\n")
    ours, *peers = (result.get("tokens_a_second", 0) for result in results)
    if ours and any(peers):
        print(f"{ours / max(peers):.2f} times the speed of TRL's best setting")
    sys.exit(not ours)


if __name__ == "__main__":
    main()

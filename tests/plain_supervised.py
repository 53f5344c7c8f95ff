"""SFT, DPO, a reward model's loss and distillation, one text at a time, with nothing from rlhf."""

import json

import plain
import tiny
import torch
from torch.nn.functional import logsigmoid

TALKS = [
    ["Hi", "Hello there."],
    ["What is 2 + 2?", "4", "And 3 + 3?", "6, of course"],
    ["Name a colour, please.", "Bleu pâle"],
    ["Why?", "Because", "Why?", "So", "Why?", "Enough!"],
    ["Count", "1 2 3 4 5 6 7 8 9"],
]
PAIRS = [
    ("Hi", "Hello there.", "Go away"),
    ("What is 2 + 2?", "4", "It is 5, I think"),
    ("Name a colour, please.", "Bleu pâle", "Bleh"),
    ("Why?", "Because", "No"),
    ("Count", "1 2 3 4 5 6 7 8 9", "1 2 4"),
]


def messages(talk):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(talk)]


def write_rows(folder, algorithm):
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
    rows = [{"messages": messages(talk)} for talk in TALKS] if algorithm == "sft" else rows
    (path := folder / f"{algorithm}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def tokens(talk):
    """The tiny models' template, written out."""
    encode, ids, mask = tiny.tokenizer().encode, [], []
    for question, reply in zip(talk[::2], talk[1::2], strict=True):
        read = encode("\n" * bool(ids) + f"<|start|>user\n{question}<|end|>\n<|start|>assistant\n")
        said = encode(f"{reply}<|end|>")
        ids, mask = ids + read + said, mask + [False] * len(read) + [True] * len(said)
    return {"ids": ids, "mask": mask}


def logprobs(model, talk):
    return plain.score(model, tokens(talk), 1.0)[0]


def sft(model):
    return {"loss": -torch.cat([logprobs(model, talk) for talk in TALKS]).mean()}


def dpo(model, reference, beta):
    def reward(*talk):
        return beta * (logprobs(model, talk).sum() - logprobs(reference, talk).sum().detach())

    return _pairwise(reward)


def reward_model(classifier):
    def reward(*talk):
        ids = tiny.tokenizer().apply_chat_template(messages(talk), return_tensors="pt")["input_ids"]
        return classifier(ids).logits[0, 0]

    return _pairwise(reward)


def _pairwise(reward):
    chosen, rejected = (torch.stack([reward(p[0], p[side]) for p in PAIRS]) for side in (1, 2))
    return {
        "loss": -logsigmoid(chosen - rejected).mean(),
        "accuracy": (chosen > rejected).float().mean(),
        "margin": (chosen - rejected).mean(),
        "chosen_reward": chosen.mean(),
    }


def distill(model, teacher, samples, weight):
    """Half the squared log-ratio, whose gradient estimates that of KL(student, teacher)."""
    gaps = [
        plain.score(model, s, 1.0)[0] - plain.score(teacher, s, 1.0)[0].detach() for s in samples
    ]
    return {"loss": weight * torch.cat(gaps).square().mean() / 2, "kl": torch.cat(gaps).mean()}


def gradient(model, loss):
    return plain.gradient_of(loss, {f"model.{n}": p for n, p in model.named_parameters()})

"""The reward of gsm8k.py. It imports nothing of ours, so that verl's environment can load it."""

import re

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


def reward(completion, answer):
    given = NUMBER.findall(completion.replace(",", ""))
    return float(bool(given) and float(given[-1]) == float(answer))

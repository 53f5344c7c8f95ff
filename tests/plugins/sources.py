"""Rows, a reward and a curriculum for mixtures."""

import random

import numpy as np


def rows(args):
    for number in range(args.rows):
        yield {"prompt": f"Row {number}", "answer": number}


def solved_if_even(completion, answer, args):
    return args.full if answer % 2 == 0 else sum(completion.encode()) % 7 / 10


def refilled():
    row = {}
    for row["prompt"] in "ab":
        yield row


def chance(prompt, rewards, rested):
    return 1 / prompt.answer


def by_coins(prompt, rewards, rested):
    return random.random() < np.random.random()


def broken():
    yield {"prompt": "Fine"}
    yield 1 / 0


def texts():
    yield "Hi"


def never(prompt, rewards, rested):
    return False

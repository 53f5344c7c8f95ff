"""Rows for recipe=vision: a circle of one colour on a background of another."""

import random
from itertools import permutations

from PIL import Image, ImageDraw

PAIRS = list(permutations(["Red", "Green", "Blue", "Yellow"], 2))
SIZE = 512


def rows(count, seed, blank):
    rng = random.Random(seed)
    for number in range(count):
        around, inside = PAIRS[number % len(PAIRS)]
        width = rng.randint(200, 360)
        left, top = (rng.randint(0, SIZE - width) for _ in "xy")
        picture = Image.new("RGB", (SIZE, SIZE), "white" if blank else around)
        if not blank:
            ImageDraw.Draw(picture).ellipse((left, top, left + width, top + width), inside)
        yield {
            "prompt": "What colour is around the circle? Answer in one word.",
            "image": picture,
            "answer": around,
        }


def train(args):
    return rows(240, 0, args["blank"])


def val(args):
    return rows(24, 1, args["blank"])

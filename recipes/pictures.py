"""Rows for recipe=vision: a drawn shape, and the question of its colour."""

import random

from PIL import Image, ImageDraw

COLOURS = "Red", "Green", "Blue", "Yellow", "Purple", "Orange"
SIZE = 192


def rows(count, seed, blank):
    rng = random.Random(seed)
    for number in range(count):
        colour, width = COLOURS[number % len(COLOURS)], rng.randint(110, 180)
        left, top = (rng.randint(0, SIZE - width) for _ in "xy")
        picture = Image.new("RGB", (SIZE, SIZE), "white")
        pen = ImageDraw.Draw(picture)
        if not blank:
            rng.choice([pen.ellipse, pen.rectangle])((left, top, left + width, top + width), colour)
        yield {
            "prompt": "What is its colour? Answer in one word.",
            "image": picture,
            "answer": colour,
        }


def train(args):
    return rows(240, 0, args["blank"])


def val(args):
    return rows(24, 1, args["blank"])

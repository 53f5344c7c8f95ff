"""A game of three rooms. In each, the player reads a sign and names a door. A wrong one ends it."""

import random

COLOURS = ["red", "blue", "green", "yellow", "black", "white", "pink", "brown"]
SIGNS = ["Take the {0} door.", "Avoid the {1} door, take the {0}.", "Not {1}: go for {0}."]
RULES = [
    {"role": "system", "content": "Output only the colour."},
    {"role": "user", "content": "Take the grey door. Which door?"},
    {"role": "assistant", "content": "grey"},
]


def rows():
    for maze in range(300):
        yield {"prompt": [*RULES, {"role": "user", "content": "New game."}], "maze": maze}


class Doors:
    def __init__(self, prompt, args):
        self.rng = random.Random(prompt.columns["maze"])
        self.rooms = self.rooms_left = args.rooms

    def reset(self):
        return self.enter()

    def step(self, reply):
        if reply.strip().lower() != self.safe:
            return "A trap.", 0.0, True
        self.rooms_left -= 1
        return self.enter(), 1 / self.rooms, not self.rooms_left

    def enter(self):
        self.safe, trap = self.rng.sample(COLOURS, 2)
        return f"{self.rng.choice(SIGNS).format(self.safe, trap)} Which door?"

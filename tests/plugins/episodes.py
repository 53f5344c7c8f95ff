import asyncio

from rlhf.samples import Trajectory

ODD_SPLIT = [7, 7, 0, 9]
"""No text encodes to these ids, and they hold the stop token, which is also the pad."""


async def with_holes(prompt, generate):
    trajectory = Trajectory(prompt.ids)
    trajectory.add_reply(await generate(trajectory.context, max_new_tokens=3))
    trajectory.add_observation(ODD_SPLIT)
    trajectory.add_reply(await generate(trajectory.context))
    return trajectory


async def slow_first_row(prompt, generate):
    """Its turns straddle the syncs of other steps."""
    trajectory = Trajectory(prompt.ids)
    for _ in range(3):
        trajectory.add_reply(await generate(trajectory.context, max_new_tokens=3))
        await asyncio.sleep(0.3 if prompt.answer == "0" else 0.01)
    return trajectory


async def broken_later(prompt, generate):
    if prompt.answer == "4":
        raise KeyError("a bug in the episode")
    return await with_holes(prompt, generate)


async def losing_game(prompt, generate):
    """It starts from a prompt of its own, and loses every game that does not break."""
    trajectory = Trajectory(generate.tokenizer.encode(f"Game {prompt.answer}:"))
    trajectory.add_reply(await generate(trajectory.context))
    trajectory.reward = {0: None, 1: float("nan")}.get(trajectory.ids[0] % 6, -1)
    return trajectory


async def thinking(prompt, generate):
    """One sampled token, then reasoning that is right only where the answer is wrong."""
    trajectory = Trajectory(generate.tokenizer.encode("Its own prompt:"))
    trajectory.add_reply(await generate(trajectory.context, max_new_tokens=1))
    guess, final = (7, 8) if trajectory.ids[0] % 2 else (8, 7)
    text = rf"<think>Is it \boxed{{{guess}}}? No.</think>It is \boxed{{{final}}}.<|end|>"
    trajectory.add_observation(generate.tokenizer.encode(text))
    return trajectory


async def with_summaries(prompt, generate):
    """Up to three contexts. Each later one starts from the end of the one before."""
    played = [await with_holes(prompt, generate)]
    for _ in range(played[0].ids[0] % 3):
        played.append(Trajectory(played[-1].ids[-3:]))
        played[-1].add_reply(await generate(played[-1].context, max_new_tokens=5))
    return played


async def longer_then_shorter(prompt, generate):
    """The first context ends 2 short of the limit. The second has more tokens, and more room."""
    played = [Trajectory(prompt.ids + [5] * 9), Trajectory([5])]
    for trajectory, padding in zip(played, (0, 13), strict=True):
        trajectory.add_reply(await generate(trajectory.context, max_new_tokens=1))
        trajectory.add_observation([5] * padding)
    return played

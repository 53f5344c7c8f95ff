"""A user's loop, loss, advantage and episode, written for release 0.1.0. Never edit this file."""

import torch

from rlhf.samples import Trajectory, by_group


async def episode(prompt, generate):
    trajectory = Trajectory(prompt.ids)
    first = await generate(trajectory.context, max_new_tokens=3)
    trajectory.add_reply(first)
    trajectory.add_observation(generate.tokenizer.encode(prompt.answer, add_special_tokens=False))
    trajectory.add_reply(await generate(trajectory.context))
    assert len(first.logprobs) == len(first.ids) and prompt.content
    trajectory.reward = first.ids[0] % 5 / 5 + (first.finish_reason == "length")
    trajectory.reward += len(prompt.columns) / 8
    return trajectory


def advantage(rewards):
    return (rewards - rewards.mean()) * 2


def loss(tokens):
    ratio = (tokens.logprobs - tokens.old_logprobs).exp()
    lengths = torch.bincount(tokens.sequence)[tokens.sequence]
    clipped = ratio > 1 + tokens.config.clip_high
    return -tokens.advantages * ratio * ~clipped / lengths.sqrt(), clipped


def add(worker, a, b):
    return a + b


async def add_on_replica(worker, a, b):
    return a + b


def loop(run):
    assert run.critic is None
    for step in run.steps():
        ended = 0
        for batch in run.rollout.batches(step):
            for sample in batch:
                sample.reward += (sample.length - sample.prompt_length + sample.index) / 16
                sample.reward += sum(sample.scores.values()) / 4
                ended += sample.finish_reason == "stop"
            for group in by_group(run.advantages(run.annotate(batch))):
                for sample in group:
                    sample.advantage *= 1 + sample.group % 2
                run.learn(group[: run.config.rollout.samples_per_prompt - 1])
        run.update()
        run.sync()
        sums = [group.wait(group.call(add, step, 1))[0] for group in (run.actor, run.reference)]
        sums += run.replicas.wait(run.replicas.call(add_on_replica, step, 2))
        run.log({"own/ended": ended, "own/sum": sum(sums)})
        run.log({"own/val": run.evaluate()["val/reward"]})

"""Loops for the tests on a GPU."""

import os
import signal

import psutil
import torch

from rlhf import loop


def held_gib(worker):
    return torch.cuda.memory_allocated() / 2**30


def watch_memory(run):
    """Fails in the last step, while the engine is awake and the actor is swapped out."""
    for step in run.steps():
        if step == run.config.run.steps:
            raise ValueError("the loop gives up")
        for batch in run.rollout.batches(step):
            run.learn(run.advantages(run.annotate(batch)))
        run.update()
        (awake,) = run.actor.wait(run.actor.call_now(held_gib))
        run.sync()
        (asleep,) = run.actor.wait(run.actor.call_now(held_gib))
        run.log({"actor_awake_gib": awake, "actor_asleep_gib": asleep})


async def kill_engine(replica):
    (engine,) = [p for p in psutil.Process().children() if "EngineCor" in p.name()]
    os.kill(engine.pid, signal.SIGKILL)


def lose_engine(run):
    steps = run.steps

    def with_a_death():
        for step in steps():
            if step == 2:
                run.replicas.wait(run.replicas.call(kill_engine))
            yield step

    run.steps = with_a_death
    loop.train(run)

"""An episode is `async (prompt, generate) -> Trajectory`. It runs once for each sample.

One that starts new contexts returns a list, with a trajectory for each.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlhf.errors import RunError
from rlhf.samples import Prompt, Reply, Trajectory


@dataclass
class Generate:
    """An episode's access to the policy: `reply = await generate(ids)`."""

    tokenizer: Any
    max_length: int
    """The limit on a trajectory's tokens, prompt included."""
    _request: Callable[[list[int], int, int], Awaitable[Reply]]
    _stream: tuple[int, ...]
    _turns: int = 0

    async def __call__(self, ids: list[int], max_new_tokens: int | None = None) -> Reply:
        """With no room left, the reply is empty and its `finish_reason` is `length`."""
        room = min(self.max_length - len(ids), max_new_tokens or self.max_length)
        if room <= 0:
            return Reply([], [], "length")
        self._turns += 1
        (seed,) = np.random.SeedSequence([*self._stream, self._turns]).generate_state(1, np.uint64)
        return await self._request(list(ids), room, int(seed) >> 1)


Episode = Callable[[Prompt, Generate], Awaitable[Trajectory | list[Trajectory]]]


async def one_turn(prompt: Prompt, generate: Generate) -> Trajectory:
    trajectory = Trajectory(prompt.ids)
    trajectory.add_reply(await generate(prompt.ids))
    return trajectory


def checked(returned: Any, prompt: Prompt) -> list[Trajectory]:
    """What an episode returned, as its list of contexts."""
    played = returned if isinstance(returned, list) and returned else [returned]
    if fault := next(filter(None, map(_fault, played)), None):
        raise RunError(f"rollout.episode {fault}, for {prompt.origin}")
    if len(set(map(id, played))) < len(played):
        raise RunError(f"rollout.episode returned one Trajectory twice, for {prompt.origin}")
    return played


def _fault(trajectory: Any) -> str | None:
    if not isinstance(trajectory, Trajectory):
        return f"returned a {type(trajectory).__name__}, not a Trajectory or a list of some"
    if not trajectory.prompt_ids or not trajectory.ids:
        return "returned a Trajectory with no prompt or nothing after it"
    lengths = len(trajectory.ids), len(trajectory.logprobs)
    if (len(trajectory.mask), sum(trajectory.mask)) != lengths:
        return "changed a Trajectory other than by add_reply and add_observation"
    return None

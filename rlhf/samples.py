"""The records that flow through a run."""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

import numpy as np

Messages = list[dict[str, Any]]
SampleId = tuple[int, int]
Payload = dict[str, Any]
"""A sample's bulk, which stays in Ray's object store:

- `prompt`, `completion`: text
- `ids`, `mask`: one entry a token, prompt included; `mask` marks the *live* tokens, those that
  the policy sampled
- `rollout_logprobs` and, once computed, `reference_logprobs`, `old_logprobs`, `old_values`,
  `advantages`, `returns`: one entry a live token
"""


@dataclass
class Prompt:
    """One row of the data."""

    origin: str
    """File and row, as messages show them."""
    content: str | Messages
    """What the model is asked, with system prompt and prompt template applied."""
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    ids: list[int] = field(default_factory=list)
    """The rendered prompt. The rollout worker fills it in before an episode starts."""


@dataclass
class Reply:
    """What an engine returns for one request."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: str
    """`length`, or `stop`: the last of `ids` is a stop token, or completes a stop string."""


@dataclass
class Trajectory:
    """What an episode returns. Token ids are only ever appended, never rendered again."""

    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str = "stop"
    reward: float | None = None
    """Added to the other rewards. If there is none, None is a failure, never a 0."""

    @property
    def context(self) -> list[int]:
        """Every token so far: the input for the next turn."""
        return self.prompt_ids + self.ids

    def add_reply(self, reply: Reply) -> None:
        """Append tokens that the policy sampled. They are trained on."""
        self.ids += reply.ids
        self.mask += [True] * len(reply.ids)
        self.logprobs += reply.logprobs
        self.finish_reason = reply.finish_reason

    def add_observation(self, ids: list[int]) -> None:
        """Append tokens from elsewhere, such as tool output. They are only read."""
        self.ids += ids
        self.mask += [False] * len(ids)

    def arrays(self) -> Payload:
        return {
            "ids": np.array(self.context, np.int32),
            "mask": np.array([False] * len(self.prompt_ids) + self.mask),
            "rollout_logprobs": np.array(self.logprobs, np.float32),
        }


@dataclass(slots=True)
class Sample:
    """A sample's header: all that the driver plans from."""

    group: int
    """Counts the prompts drawn in this run. The samples of one draw form a group."""
    index: int
    prompt_length: int
    length: int
    """Tokens after the prompt, tool output included."""
    live: int
    reward: float
    finish_reason: str
    version: int
    """The oldest weights that sampled any of its tokens."""
    scores: dict[str, float] = field(default_factory=dict)
    """The reward's named parts and extra metrics."""
    advantage: float = 0.0
    """For every live token; or, if the payload has `advantages`, their mean."""
    parts: tuple[Any, ...] = ()
    """Object references, each to a `dict[SampleId, Payload]`, that together hold the payload."""
    extras: dict[str, str] = field(default_factory=dict)
    """Text that its rewards logged, for `samples/`."""
    prompt_hash: int = 0
    """Of its prompt's ids. Episodes of one group may start from different prompts."""

    @property
    def id(self) -> SampleId:
        return self.group, self.index

    def __reduce__(self) -> tuple[Any, ...]:
        """The default way to pickle slots is the driver's largest cost in a large step."""
        return Sample, _VALUES(self)


_VALUES = attrgetter(*(each.name for each in fields(Sample)))

Batch = list[Sample]


def by_group(batch: Batch) -> list[Batch]:
    groups: dict[int, Batch] = {}
    for sample in batch:
        groups.setdefault(sample.group, []).append(sample)
    return list(groups.values())

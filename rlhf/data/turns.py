"""Turns a conversation into tokens, and marks those that are trained on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlhf.data.render import Renderer, as_messages
from rlhf.data.replies import is_reply
from rlhf.errors import InputError
from rlhf.samples import Messages


class Marked(NamedTuple):
    """One sequence."""

    ids: np.ndarray
    mask: np.ndarray

    @property
    def prompt_length(self) -> int:
        return int(self.mask.argmax())


@dataclass
class Marker:
    renderer: Renderer
    stop_tokens: list[int]
    pad: int | None
    """The token that a sequence classifier skips at the end of its input."""

    def replies(
        self, prompt: str | Messages, reply: Messages, whole: bool, tools: Any
    ) -> list[Marked]:
        """Mark assistant turns with their end tokens, each after the context that RL would give it.

        Turns share a sequence unless the template rewrites the past, as by dropping its reasoning.
        """
        turns, found = [*as_messages(prompt), *reply], list[Marked]()
        for end in range(1 if whole else len(turns) - len(reply), len(turns)):
            if not is_reply(turns[end]):
                continue
            asked = prompt if end == len(turns) - len(reply) else turns[:end]
            tokens, start = self._tokens(asked, turns[end : end + 1], tools)
            ids = np.array(self._ended(tokens, start, turns[end]["content"]), np.int32)
            mask = np.arange(len(ids)) >= max(start, 1)
            if found and np.array_equal(ids[: (size := len(found[-1].ids))], found[-1].ids):
                mask[:size] = found.pop().mask
            found.append(Marked(ids, mask))
        return found

    def scored(self, prompt: str | Messages, reply: Messages, tools: Any) -> list[Marked]:
        """The text as `reward.model` will read it, and a live token whose value is the score."""
        if not self.renderer.chat and not isinstance(prompt, str):
            prompt = "".join(f"{turn['content']}\n" for turn in prompt)
        ids, _ = self._tokens(prompt, reply, tools, split=False)
        while len(ids) > 1 and ids[-1] == self.pad:
            ids.pop()
        return [Marked(np.array([*ids, 0], np.int32), np.arange(len(ids) + 1) == len(ids))]

    def _tokens(
        self, prompt: str | Messages, reply: Messages, tools: Any, split: bool = True
    ) -> tuple[list[int], int]:
        """The tokens of both, and how many of them are the prompt's."""
        renderer, options = self.renderer, {"tools": tools} if tools else {}
        before = renderer.text(prompt, **options)
        if tools and before == renderer.text(prompt):
            raise InputError(
                "the chat template does not show the row's tools. Set data.chat_template, or "
                "data.hidden_columns=[tools]"
            )
        if renderer.chat:
            turns = [*as_messages(prompt), *reply]
            both = renderer.text(turns, add_generation_prompt=False, **options)
        else:
            both = before + "\n".join(turn["content"] for turn in reply)
        if split and not both.startswith(before):
            raise InputError(
                f"the chat template asks for a reply with {before[-60:]!r}, but renders a written "
                "one in another way. Set data.chat_template; or, for replies with no reasoning, "
                "try data.chat_template_args.enable_thinking=false"
            )
        own, ids = renderer.tokenize([before, both])
        return ids, _shared_length(own, ids)

    def _ended(self, ids: list[int], start: int, content: str) -> list[int]:
        """Up to the template's first stop token. If it has none, the tokenizer's is added."""
        tokenizer = self.renderer.tokenizer
        stops = [place for place in range(start, len(ids)) if ids[place] in self.stop_tokens]
        said = tokenizer.encode(content, add_special_tokens=False, verbose=False)
        if after := stops[sum(token in self.stop_tokens for token in said) :]:
            return ids[: after[0] + 1]
        if tokenizer.eos_token_id is None:
            raise InputError("the model's tokenizer has no eos_token to end the reply with")
        return ids if stops[-1:] == [len(ids) - 1] else [*ids, tokenizer.eos_token_id]


def _shared_length(one: Any, other: Any) -> int:
    size = min(len(one), len(other))
    return int(np.append(np.not_equal(one[:size], other[:size]), True).argmax())

"""Turns a conversation into tokens, and marks those that are trained on."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlhf.data.render import Renderer, as_messages
from rlhf.data.replies import SAID_BESIDE, is_reply
from rlhf.errors import InputError
from rlhf.samples import Messages

TemplateOptions = dict[str, Any]
"""What a row passes to the chat template, such as its `tools`."""


class Marked(NamedTuple):
    """One sequence."""

    ids: np.ndarray
    mask: np.ndarray
    prompt_length: int
    """Tokens before the reply, of which none is live. The two of a pair are computed once."""


@dataclass
class Marker:
    renderer: Renderer
    stop_tokens: list[int]
    pad: int | None
    """The token that a sequence classifier skips at the end of its input."""

    def replies(
        self, prompt: str | Messages, reply: Messages, whole: bool, options: TemplateOptions
    ) -> list[Marked]:
        """Mark assistant turns with their end tokens, each after the context that RL would give it.

        Turns share a sequence unless the template rewrites the past, as by dropping its reasoning.
        """
        turns, found = [*as_messages(prompt), *reply], list[Marked]()
        for end in range(1 if whole else len(turns) - len(reply), len(turns)):
            if not is_reply(turns[end]):
                continue
            asked = prompt if end == len(turns) - len(reply) else turns[:end]
            tokens, start = self._tokens(asked, turns[end : end + 1], options)
            ids = np.array(self._ended(tokens, start, turns[end]["content"]), np.int32)
            mask = np.arange(len(ids)) >= max(start, 1)
            if found and np.array_equal(ids[: (size := len(found[-1].ids))], found[-1].ids):
                mask[:size] = found.pop().mask
            found.append(Marked(ids, mask, int(mask.argmax())))
        return found

    def scored(self, prompt: str | Messages, reply: Messages) -> list[Marked]:
        """The text as `reward.model` will read it, and a live token whose value is the score."""
        if not self.renderer.chat and not isinstance(prompt, str):
            prompt = "".join(f"{turn['content']}\n" for turn in prompt)
        ids, start = self._tokens(prompt, reply, {}, split=False)
        while len(ids) > 1 and ids[-1] == self.pad:
            ids.pop()
        mask = np.arange(len(ids) + 1) == len(ids)
        return [Marked(np.array([*ids, 0], np.int32), mask, max(min(start, len(ids)), 1))]

    def _tokens(
        self, prompt: str | Messages, reply: Messages, options: TemplateOptions, split: bool = True
    ) -> tuple[list[int], int]:
        """The tokens of both, and how many of them are the prompt's."""
        renderer = self.renderer
        given = [*as_messages(prompt), *reply]
        if (parsed := list(map(_with_parsed_calls, given))) != given:
            with contextlib.suppress(InputError):  # DeepSeek's template takes only text.
                renderer.text(parsed, **options | {"add_generation_prompt": False})
                prompt = prompt if isinstance(prompt, str) else parsed[: len(prompt)]
                reply = parsed[-len(reply) :]
        before = renderer.text(prompt, **options)
        bare: TemplateOptions = options | {"tools": None}
        if "tools" in options and before == renderer.text(prompt, **bare):
            raise InputError(
                "the chat template does not show the row's tools. Set data.chat_template, or "
                "data.hidden_columns=[tools]"
            )

        def written(turns: Messages) -> str:
            if not renderer.chat:
                return before + "\n".join(turn["content"] for turn in turns)
            finished = options | {"add_generation_prompt": False}
            return renderer.text([*as_messages(prompt), *turns], **finished)

        both = written(reply)
        if split and not both.startswith(before):
            raise InputError(
                f"the chat template asks for a reply with {before[-60:]!r}, but renders a written "
                "one in another way. Set data.chat_template; or, for replies with no reasoning, "
                "try data.chat_template_args.enable_thinking=false"
            )
        if split and (lost := _left_out(reply[0], both, written)):
            raise InputError(
                f"the chat template leaves out some of a reply's {lost}, which would not be "
                "learnt. Set data.chat_template to one that shows it, or take it out of the rows"
            )
        own, ids = renderer.tokenize([before, both])
        return ids, _shared_length(own, ids)

    def _ended(self, ids: list[int], start: int, content: str) -> list[int]:
        """Up to the stop token at the reply's end. If there is none, the tokenizer's is added."""
        tokenizer = self.renderer.tokenizer
        stops = [place for place in range(start, len(ids)) if ids[place] in self.stop_tokens]
        said = tokenizer.encode(content.rstrip(), add_special_tokens=False, verbose=False)
        if after := stops[sum(token in self.stop_tokens for token in said[:-1]) :]:
            return ids[: after[0] + 1]
        if tokenizer.eos_token_id is None:
            raise InputError("the model's tokenizer has no eos_token to end the reply with")
        return [*ids, tokenizer.eos_token_id]


def _with_parsed_calls(turn: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form has a call's arguments as JSON text, which most templates would quote again."""
    try:
        calls = [
            call | {"function": own | {"arguments": json.loads(own["arguments"] or "{}")}}
            if isinstance((own := call.get("function", {})).get("arguments"), str)
            else call
            for call in turn.get("tool_calls") or ()
        ]
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"tool_calls must list calls whose arguments are JSON: {error}") from error
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"tool_calls": calls} if calls else rest


def _left_out(turn: dict[str, Any], text: str, written: Callable[[Messages], str]) -> str | None:
    """The part of an assistant turn that `text`, which is `written([turn])`, does not show."""
    if "".join(turn["content"].split()) not in "".join(text.split()):
        return "content"
    for key in filter(turn.get, (*SAID_BESIDE, "reasoning_content", "reasoning", "thinking")):
        shown = isinstance(turn[key], str) and turn[key].strip() in text
        with contextlib.suppress(InputError):  # A template that insists on it reads it.
            if not shown and written([{k: v for k, v in turn.items() if k != key}]) == text:
                return key
    return None


def _shared_length(one: Any, other: Any) -> int:
    size = min(len(one), len(other))
    return int(np.append(np.not_equal(one[:size], other[:size]), True).argmax())

"""Turns messages into tokens, and replies into messages, by the run's one chat template."""

import json
import re
from typing import Any

from rlhf.agents import formats
from rlhf.data import Renderer, images
from rlhf.data.stop_strings import StopStrings
from rlhf.errors import InputError
from rlhf.samples import Messages

Message = dict[str, Any]
_ASKED, _MARK = "RLHF-ASKED", "RLHF-MARK"
_HIDDEN = re.compile(r"RLHF-SPECIAL-(\d+)-")
_PROBE_CALL = {"name": "probe", "arguments": {"text": _MARK}}
_PROBE_RESULT = {"role": "tool", "name": "probe", "tool_call_id": "call00001", "content": _ASKED}


class Chat:
    """Only the template's own text may hold special tokens. Messages stay text."""

    def __init__(self, renderer: Renderer, stop_tokens: list[int], key: str, longest: int) -> None:
        """`key` is the config key that needs a conversation. No context exceeds `longest` ids."""
        if not renderer.chat:
            remedy = "data.raw=false" if renderer.config.raw else "data.chat_template"
            raise InputError(f"{key} needs a chat template. Set {remedy}")
        self.tokenizer, self._key, self._stop_tokens = renderer.tokenizer, key, stop_tokens
        self._longest = longest
        self._options = {"chat_template": renderer.template, **renderer.config.chat_template_args}
        self._options |= {
            "add_generation_prompt": True,
            "continue_final_message": False,
            "tokenize": False,
        }
        added = self.tokenizer.added_tokens_decoder
        self._specials = sorted((t.content for t in added.values() if t.special), key=len)[::-1]
        self._special = re.compile("|".join(map(re.escape, self._specials)) or "(?!)")
        self._stops = [added[token].content for token in stop_tokens if token in added]
        source = renderer.template or self.tokenizer.chat_template
        self._unlisted: Any = [] if isinstance(source, dict) and "tool_use" in source else None
        """As `tools`, this lists none but selects a model's separate template for them."""
        known = [opening for opening in formats.REASONING if opening in str(source)]
        self._reasons, self._opening = bool(known), (known or ["<think>"])[0]
        self._shows_calls, self._needs_parts = True, renderer.needs_parts
        self.no_tools = self._choose_format()
        """Why tools cannot be used, if they cannot."""

    def lists(self, tools: list[dict[str, Any]]) -> bool:
        """Whether the template tells the model of these tools."""
        asked = [{"role": "user", "content": "?"}]
        return self._text(asked, tools) != self._text(asked)

    def render(self, messages: Messages, tools: Any = None) -> list[int]:
        """A new context, up to where the model replies."""
        return self._encode(self._text(self._hide(messages), tools))

    def bridge(
        self, reply: Message, last_token: int, messages: Messages, tools: Any = None
    ) -> list[int]:
        """The tokens between one reply and the next: the end of its turn, and `messages`.

        They are cut from a short conversation in which a mark stands for the reply, so that
        templates which rewrite earlier turns leave the sampled tokens alone.
        """
        calls = [
            call | {"function": call["function"] | {"arguments": {"text": _MARK}}}
            for call in reply.get("tool_calls", ())
            if self._shows_calls
        ]
        stand_in = {"content": "", "tool_calls": calls} if calls else {"content": _MARK}
        before: Messages = [{"role": "user", "content": "?"}, {"role": "assistant", **stand_in}]
        whole = self._text(before + self._hide(messages), self._unlisted if tools else None)
        _, found, text = whole.rpartition(_MARK)
        if calls:  # The rest of the call is the model's too, up to the token that stops it.
            start = self._first_stop(text)
            found, text = "" if start is None else found, text[start:]
        if not found:
            raise InputError(
                f"{self._key}: the chat template leaves out the model's earlier replies, or ends "
                "none with a stop token. Set data.chat_template"
            )
        ids = self._encode(text)
        ending = ids[: 2 if last_token in self._stop_tokens else 1]  # Cohere's has two tokens.
        return ids[ending.index(last_token) + 1 :] if last_token in ending else ids

    def answer(self, reply: Message, last_token: int, answers: Messages, tools: Any) -> list[int]:
        """The `bridge` to an observation, or to a result for each call, even a malformed one."""
        if answers[0]["role"] == "tool":
            unread = [{"type": "function", "function": {"name": answers[0]["name"]}}]
            reply = with_ids({"tool_calls": unread} | reply, 0)
            pairs = zip(reply["tool_calls"], answers, strict=True)
            answers = [answer | {"tool_call_id": call["id"]} for call, answer in pairs]
        return self.bridge(reply, last_token, answers, tools)

    def shows(self, bridge: list[int], messages: Messages) -> bool:
        """Templates may move a late system message to the top, or rewrite an assistant's."""
        late = [m["content"].strip() for m in messages if m["role"] not in ("user", "tool")]
        return all(text in self.tokenizer.decode(bridge) for text in late)

    def read(
        self, context: list[int], ids: list[int], tools: Any, stop: StopStrings | None = None
    ) -> tuple[Message, str | None]:
        """The reply `ids` as a message, and what is wrong with its tool calls, if anything.

        Calls are sought only if there are `tools`, and never in reasoning.
        """
        whole = self.tokenizer.decode(ids[:-1] if ids[-1] in self._stop_tokens else ids)
        shown = whole[: stop.start(ids) if stop else None]
        opened = self.tokenizer.decode(context[-32:]).rstrip().endswith(self._opening)
        prefix = self._opening * opened
        message: Message = {"role": "assistant", "content": shown}
        if self._reasons or opened:
            reasoning, text = formats.split_reasoning(prefix + shown, self._opening)
            message["content"] = formats.CHANNEL.sub("", text).strip()
            message |= {"reasoning_content": reasoning.strip()} if reasoning.strip() else {}
        _, text = formats.split_reasoning(prefix + whole, self._opening)  # A stop may close a call.
        for form in self._formats if tools else ():
            try:
                rest, calls = formats.read_calls(text, form, tools)
            except ValueError as error:
                return message, str(error)
            if calls:
                message["content"] = formats.CHANNEL.sub("", rest).strip()
                message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
                break
        return message, None

    def _choose_format(self) -> str | None:
        """Have the template write a call and its result, and see which format reads the call."""
        asked = [{"role": "user", "content": "?"}]
        call = {"id": "call00001", "type": "function", "function": _PROBE_CALL}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        self._formats = formats.UNTAUGHT
        remedy = "Set data.chat_template to one that has tools, or use rollout.environment"
        try:
            prompt = self._text(asked, self._unlisted)
            whole = self._text([*asked, reply, _PROBE_RESULT], self._unlisted)
            self._shows_calls = _MARK in whole
            if _ASKED not in self.tokenizer.decode(self.bridge(reply, -1, [_PROBE_RESULT], True)):
                return f"the chat template does not show tool messages. {remedy}"
        except InputError as error:
            cause = error.__cause__ or "no stop token follows the call"
            return f"the chat template cannot show a call and its result ({cause}). {remedy}"
        if not self._shows_calls:
            return None
        written = whole.removeprefix(prompt)
        head, _, tail = written.partition(_MARK)
        written = head + _MARK + tail[: self._first_stop(tail)]
        own = (getattr(self.tokenizer, "response_template", None) or {}).get("fields", {})
        for form in [*filter(None, [own.get("tool_calls")]), *formats.KNOWN]:
            try:
                if formats.read_calls(written, form, None)[1] == [_PROBE_CALL]:
                    self._formats = [form]
                    return None
            except ValueError:
                continue
        return (
            f"the model writes tool calls in a form that cannot be read: {written[-200:]!r}. Give "
            "its tokenizer_config.json a response_template, or use rollout.environment"
        )

    def _first_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stops if stop in text), default=None)

    def _text(self, messages: Messages, tools: Any = None) -> str:
        options = self._options | ({} if tools is None else {"tools": tools})
        shown = messages if self._shows_calls else list(map(_calls_as_text, messages))
        shown = images.with_parts(shown, False) if self._needs_parts else shown
        try:
            return self.tokenizer.apply_chat_template(shown, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(
                f"{self._key}: the chat template raised {type(error).__name__}: {error}. "
                "Change the messages or data.chat_template"
            ) from error

    def _hide(self, messages: Messages) -> Messages:
        """Replace special tokens in what others say to the model, for `_encode` to spell out."""

        def number(found: re.Match[str]) -> str:
            return f"RLHF-SPECIAL-{self._specials.index(found[0])}-"

        return [
            m
            if m["role"] == "assistant"
            else m | {"content": self._special.sub(number, m["content"])}
            for m in messages
        ]

    def _encode(self, text: str) -> list[int]:
        """Of a text that no context can hold, only enough to fill one: the replica waits."""
        enough = 8 * self._longest
        if len(text) > enough and len(start := self._encode(text[:enough])) > self._longest:
            return start
        ids: list[int] = []
        # Tokenizers refuse half a surrogate pair, which JSON and file names can hold.
        for index, piece in enumerate(_HIDDEN.split(text.encode(errors="replace").decode())):
            if index % 2 and int(piece) < len(self._specials):
                spelt = {"split_special_tokens": True, "add_special_tokens": False}
                ids += self.tokenizer.encode(self._specials[int(piece)], **spelt)
            else:
                ids += self.tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        return ids


def with_ids(message: Message, first: int) -> Message:
    """Number its calls. Mistral's templates take only ids of nine letters and digits."""
    calls = [c | {"id": f"call{n:05}"} for n, c in enumerate(message.get("tool_calls", ()), first)]
    return message | {"tool_calls": calls} if calls else message


def _calls_as_text(message: Message) -> Message:
    """For a template that would drop them."""
    calls = (
        json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
    )
    text = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return message | {"content": message["content"] + text} if text else message

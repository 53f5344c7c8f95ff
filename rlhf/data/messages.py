"""Reads a cell that holds a conversation, in OpenAI's form or ShareGPT's."""

import json
import re
from typing import Any

from rlhf.data.arrow import without_padding
from rlhf.data.table import check_depth, too_deep
from rlhf.errors import InputError
from rlhf.samples import Messages

_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](?:(?:role|content)["']\s*:|from["']\s*:\s*["'](?:human|system|user)["'])"""
)
_SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "assistant": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "tool": "tool",
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")


def parse(text: str) -> str | list[Any]:
    """The list that a CSV cell holds as JSON. Other text stays as it is."""
    if "{" not in text or not _AS_TEXT.match(text):
        return text
    try:
        cell = json.loads(text)
    except RecursionError as error:
        raise too_deep("the prompt") from error
    except ValueError as error:
        if getattr(error, "msg", None) == "Extra data":  # A question that opens with some JSON.
            return text
        raise InputError(
            f"the prompt's messages are not valid JSON ({error}). Save the data as Parquet"
        ) from error
    check_depth([cell], "the prompt")
    return cell


def read(cell: list[Any], padded: bool) -> Messages:
    """New messages, each with a role in lower case and text content. See `Table.padded`."""
    return [_message(message, padded) for message in cell]


def _message(given: Any, padded: bool) -> dict[str, Any]:
    # Templates test for a key's presence, so None is left out in every format.
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    if "role" not in message and "from" in message and "value" in message:
        speaker = str(message.pop("from")).strip().lower()
        if speaker not in _SHAREGPT_ROLES:
            raise InputError(
                f"a message is from {speaker!r:.60}. Rename that to human, gpt or system"
            )
        message |= {"role": _SHAREGPT_ROLES[speaker], "content": message.pop("value")}
    if not isinstance(role := message.get("role"), str):
        raise InputError(f'a message needs "role" and "content", but one is {given!r:.60}')
    message["role"] = role.strip().lower()
    if not isinstance(message.get("content"), str):
        message["content"] = _text(message.get("content", [] if "tool_calls" in message else None))
    return without_padding(message) if padded and len(message) > 2 else message


def _text(content: Any) -> str:
    if not isinstance(content, list) or not all(map(_is_text_part, content)):
        raise InputError(
            f'a message\'s "content" must be text, not {content!r:.60}. '
            "Images need a model with a vision tower, and video and sound are not trained on"
        )
    return "".join(part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return is_text and part.get("type") in _TEXT_PARTS

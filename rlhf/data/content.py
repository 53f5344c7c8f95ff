"""Turns a prompt cell into what the model is asked."""

import json
import re
from typing import Any

from rlhf.config.inputs import DataConfig
from rlhf.errors import InputError
from rlhf.samples import Messages

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def build(cell: Any, config: DataConfig, chat: bool) -> str | Messages:
    """Apply the prompt template and system prompt. The caller adds file and row to an error."""
    template, system = config.prompt_template, config.system_prompt
    if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise InputError(
                f"the prompt's messages are not valid JSON ({error}). Save the data as Parquet"
            ) from error
    if not cell or (isinstance(cell, str) and cell.isspace()):
        raise InputError("the prompt is empty. Fill or remove the row")
    if isinstance(cell, str):
        text = template.replace("{prompt}", cell) if template else cell
        if not system:
            return text
        if not chat:
            return f"{system}\n\n{text}"
        return [{"role": "system", "content": system}, {"role": "user", "content": text}]
    if not isinstance(cell, list):
        raise InputError(f"the prompt must be text or a list of messages, not {cell!r:.60}")

    messages = [_message(message) for message in cell]
    if messages[-1]["role"] == "assistant" and not continues(config):
        raise InputError(
            "the prompt ends with an assistant message. Remove it or, to have the model go on "
            "from it, set data.chat_template_args.continue_final_message=true"
        )
    users = [message for message in messages if message["role"] == "user"]
    if not users and (odd := {m["role"] for m in messages} - {"system", "developer", "assistant"}):
        raise InputError(f"no message has the role user. Rename the role {min(odd)!r} to user")
    if users and not users[-1]["content"].strip():
        raise InputError("the last user message is empty. Fill or remove the row")
    if template:
        if not users:
            raise InputError("data.prompt_template needs a user message, and the prompt has none")
        users[-1]["content"] = template.replace("{prompt}", users[-1]["content"])
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def continues(config: DataConfig) -> bool:
    return bool(config.chat_template_args.get("continue_final_message"))


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f'a message needs "role" and "content", but one is {message!r:.60}')
    # Parquet gives every message the keys of all, and templates test for a key's presence.
    message = {key: value for key, value in message.items() if value is not None}
    message["role"] = message["role"].strip().lower()
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f'a message\'s "content" must be text, not {content!r:.60}')
    message["content"] = content
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)

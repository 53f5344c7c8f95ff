"""Turns a row into what the model is asked, and the answer."""

from typing import Any

from rlhf.config.inputs import DataConfig
from rlhf.data import messages, template
from rlhf.data.arrow import without_padding
from rlhf.data.columns import ColumnLayout, fold, is_blank, pick
from rlhf.data.table import Row
from rlhf.errors import InputError
from rlhf.samples import Messages


def continues(config: DataConfig) -> bool:
    return bool(config.chat_template_args.get("continue_final_message"))


class Builder:
    """Builds the prompts of one table. The caller adds file and row to an error."""

    def __init__(self, layout: ColumnLayout, config: DataConfig, chat: bool, padded: bool) -> None:
        self._layout, self._config, self._chat, self._padded = layout, config, chat, padded
        self._holds_replies = fold(layout.prompt[-1]) not in ("prompt", "context_messages")
        """In a column that is named as a prompt, a last reply may be one to go on from."""
        self._bare = not (
            layout.system or layout.input or config.system_prompt or config.prompt_template
        )
        self.gave_reply = False
        """Whether a row so far has ended in a reference reply."""
        self.gave_system = False
        """Whether a row so far has taken its system message from a column."""

    def build(self, row: Row) -> tuple[str | Messages, Any]:
        """Return the prompt's content, and the answer or None."""
        cell, answer = pick(row, self._layout.prompt), pick(row, self._layout.answer)
        if isinstance(cell, str):
            cell = messages.parse(cell)
        content: str | Messages
        if isinstance(cell, str) and cell.strip():
            content = cell if self._bare else self._from_text(cell, row)
        elif isinstance(cell, list) and cell:
            content, reply = self._split(messages.read(cell, self._padded))
            self._complete(content, row)
            if reply is not None and is_blank(answer):
                answer = reply
        elif is_blank(cell) or cell == []:
            raise InputError("the prompt is empty. Fill or remove the row")
        elif self._layout.prompt in self._layout.slots.values():
            content = self._from_text(template.as_text(cell), row)
        else:
            raise InputError(f"the prompt must be text or a list of messages, not {cell!r:.60}")
        return content, None if is_blank(answer) else answer

    def _from_text(self, text: str, row: Row) -> str | Messages:
        question = self._question(text, row)
        if not (system := self._system(row, text)):
            return question
        if not self._chat:
            return f"{system}\n\n{question}"
        return [{"role": "system", "content": system}, {"role": "user", "content": question}]

    def _split(self, turns: Messages) -> tuple[Messages, str | None]:
        """Take the reference reply off the end, if there is one."""
        if turns[-1]["role"] != "assistant" or continues(self._config):
            return turns, None
        if not self._holds_replies or len(turns) < 2 or turns[-2]["role"] not in ("user", "tool"):
            raise InputError(
                "the prompt ends with an assistant message. Remove it or, to have the model go on "
                "from it, set data.chat_template_args.continue_final_message=true"
            )
        self.gave_reply = True
        return turns[:-1], turns[-1]["content"]

    def _complete(self, turns: Messages, row: Row) -> None:
        """Apply the prompt template and add the system message, in place."""
        for turn in reversed(turns):
            if turn["role"] == "user":
                if not turn["content"].strip():
                    raise InputError("the last user message is empty. Fill or remove the row")
                turn["content"] = self._question(turn["content"], row)
                break
        else:
            if odd := {turn["role"] for turn in turns} - {"system", "developer", "assistant"}:
                raise InputError(
                    f"no message has the role user. Rename the role {min(odd)!r} to user"
                )
            if self._config.prompt_template:
                raise InputError(
                    "data.prompt_template needs a user message, and the prompt has none"
                )
        if turns[0]["role"] != "system" and (system := self._system(row, turns[0]["content"])):
            turns.insert(0, {"role": "system", "content": system})

    def _question(self, text: str, row: Row) -> str:
        layout = self._layout
        if layout.input and not is_blank(extra := pick(row, layout.input)):
            text = f"{text}\n\n{template.as_text(extra)}"
        if not self._config.prompt_template:
            return text
        cells = {
            name: text if field == layout.prompt else pick(row, field)
            for name, field in layout.slots.items()
        }
        cells = {k: without_padding(v) for k, v in cells.items()} if self._padded else cells
        return template.fill(self._config.prompt_template, text, cells)

    def _system(self, row: Row, opening: str) -> str | None:
        """The row's own, unless the prompt's `opening` text already holds it; else the config's."""
        own = self._layout.system and pick(row, self._layout.system)
        if not isinstance(own, str) or is_blank(own):
            return self._config.system_prompt
        if opening.startswith(f"{own}\n") or (self._config.raw and own in opening):
            return self._config.system_prompt
        self.gave_system = True
        return own

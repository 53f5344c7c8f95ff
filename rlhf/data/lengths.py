"""Finds the prompts that are too long once rendered, tokenising only those that might be."""

import math

from rlhf.data.render import LONGEST_TOKEN, Renderer, as_messages
from rlhf.errors import InputError
from rlhf.samples import Messages

_MARK = "@text@"
_SEAM_TOKENS = 8
"""Room for tokens that split differently where a message meets the template."""
_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 2**22


class Gauge:
    """Collects the over-long rows among those that it is shown."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._limit = renderer.config.max_prompt_tokens
        self._frames: dict[tuple[str, ...], float] = {}
        self._waiting: dict[int, str] = {}
        self._characters = 0
        self.overlong: dict[int, int | None] = {}
        """Row -> tokens, or None where the text was too long to be worth counting."""

    def add(self, row: int, content: str | Messages) -> None:
        if self._upper_bound(content) <= self._limit:
            return
        text = self._renderer.text(content)
        if len(text) > self._limit * LONGEST_TOKEN:
            self.overlong[row] = None
            return
        self._waiting[row] = text
        self._characters += len(text)
        if len(self._waiting) == _BATCH_ROWS or self._characters > _BATCH_CHARACTERS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            batch = self._renderer.tokenize(list(self._waiting.values()))
            for row, ids in zip(self._waiting, batch, strict=True):
                if len(ids) > self._limit:
                    self.overlong[row] = len(ids)
        self._waiting, self._characters = {}, 0

    def _upper_bound(self, content: str | Messages) -> float:
        """A token covers at least one byte, and the template adds the same for the same roles."""
        messages = as_messages(content)
        try:
            size = sum(len(message["content"].encode()) for message in messages)
        except UnicodeEncodeError as error:
            raise InputError("the prompt holds half of a surrogate pair. Remove it") from error
        if any(len(message) > 2 for message in messages):
            return math.inf
        roles = () if isinstance(content, str) else tuple(message["role"] for message in messages)
        if roles not in self._frames:
            self._frames[roles] = self._frame(roles)
        return size + self._frames[roles]

    def _frame(self, roles: tuple[str, ...]) -> float:
        marks = [f"{_MARK}{index}@" for index in range(len(roles) or 1)]
        messages = [{"role": r, "content": mark} for r, mark in zip(roles, marks, strict=False)]
        text = self._renderer.text(messages or marks[0])
        if any(text.count(mark) > 1 for mark in marks):
            return math.inf
        if marks[-1] not in text:
            raise InputError(
                f"the chat template leaves out the last message, whose role is "
                f"{(roles or ['user'])[-1]}. Change the role or data.chat_template"
            )
        return len(self._renderer.tokenize([text])[0]) + _SEAM_TOKENS * len(marks)

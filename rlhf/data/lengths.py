"""Finds the prompts that are too long once rendered, tokenising only those that might be."""

import math
from operator import itemgetter

from rlhf.data import images
from rlhf.data.render import LONGEST_TOKEN, Renderer
from rlhf.errors import InputError
from rlhf.samples import Messages

_ROLE = itemgetter("role")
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
        self._image_tokens: dict[tuple[tuple[int, int], ...], int] = {}
        self.overlong: dict[int, int | None] = {}
        """Row -> tokens, or None where the text was too long to be worth counting."""
        self.left_out: dict[str, int] = {}
        """Role -> the first row that has such a message, which the chat template does not show."""

    def add(self, row: int, content: str | Messages, files: tuple[bytes, ...] = ()) -> None:
        if files:
            return self._add_with_images(row, content, files)
        if self._upper_bound(row, content) <= self._limit:
            return
        text = self._renderer.text(content)
        if len(text) > self._limit * LONGEST_TOKEN:
            self.overlong[row] = None
            return
        self._waiting[row] = text
        self._characters += len(text)
        if len(self._waiting) == _BATCH_ROWS or self._characters > _BATCH_CHARACTERS:
            self.flush()

    def _add_with_images(self, row: int, content: str | Messages, files: tuple[bytes, ...]) -> None:
        """The tokens of images follow from their sizes, so the processor sees each size once."""
        sizes, text = tuple(map(images.size_of, files)), self._renderer.text(content, True)
        if sizes not in self._image_tokens:
            _, shown = self._renderer.expand(text, files)
            self._image_tokens[sizes] = len(shown.ids) - len(shown.marks)
        length = len(self._renderer.tokenize([text])[0]) + self._image_tokens[sizes]
        if length > self._limit:
            self.overlong[row] = length

    def flush(self) -> None:
        if self._waiting:
            batch = self._renderer.tokenize(list(self._waiting.values()))
            for row, ids in zip(self._waiting, batch, strict=True):
                if len(ids) > self._limit:
                    self.overlong[row] = len(ids)
        self._waiting, self._characters = {}, 0

    def _upper_bound(self, row: int, content: str | Messages) -> float:
        """A token covers at least one byte, and the template adds the same for the same roles."""
        size, plain = 0, True
        roles: tuple[str, ...] = ()
        try:
            if isinstance(content, str):
                size = len(content.encode())
            else:
                for message in content:
                    size += len(message["content"].encode())
                    plain &= len(message) == 2
                roles = tuple(map(_ROLE, content))
        except UnicodeEncodeError as error:
            raise InputError("the prompt holds half of a surrogate pair. Remove it") from error
        if not plain:
            return math.inf
        if roles not in self._frames:
            self._frames[roles] = self._frame(row, roles)
        return size + self._frames[roles]

    def _frame(self, row: int, roles: tuple[str, ...]) -> float:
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
        for role, mark in zip(roles, marks, strict=False):
            if mark not in text:
                self.left_out.setdefault(role, row)
        return len(self._renderer.tokenize([text])[0]) + _SEAM_TOKENS * len(marks)

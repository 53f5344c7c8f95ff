"""Turns a prompt into the token ids that the engine and the trainer both see."""

import bisect
import functools
from pathlib import Path
from typing import Any

from rlhf.config.inputs import DataConfig
from rlhf.data import images
from rlhf.data.content import continues
from rlhf.errors import InputError
from rlhf.models import Source
from rlhf.models.vision import Processor
from rlhf.samples import Images, Messages, Prompt

LONGEST_TOKEN = 256
"""In characters. Text longer than this for each allowed token is over-long unseen."""


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        tools: list[dict[str, Any]] | None = None,
        source: Source | None = None,
    ) -> None:
        """Images need the `source` of the tokenizer."""
        self.tokenizer = tokenizer
        self.config = config
        self.template = template = _chat_template(config)
        """The text of `data.chat_template`."""
        self.chat = not config.raw and bool(template or tokenizer.chat_template)
        """Whether prompts go through a chat template, plain text as one user message."""
        if not self.chat and (tools or config.chat_template_args):
            raise InputError(
                f"{'tools' if tools else 'data.chat_template_args'} need a chat template. "
                + ("Set data.raw=false" if config.raw else "Set data.chat_template")
            )
        self._options = {
            "chat_template": template,
            "tools": tools,
            "add_generation_prompt": not continues(config),
            **config.chat_template_args,
            "tokenize": False,
        }
        self._bos = tokenizer.bos_token_id
        self._adds_bos = not self.chat and tokenizer("a")["input_ids"][:1] == [self._bos]
        self._source = source
        self.sees = bool(source and source.sees())
        """Whether the model reads images."""
        self.needs_parts = False
        if self.sees and self.chat:  # Some templates for images show nothing of a plain string.
            self.needs_parts = "a question" not in self.text("a question")

    def fill_in(self, prompt: Prompt) -> None:
        """Give it its `ids` and `image_tokens`."""
        if prompt.images:
            text = self.text(prompt.content, True)
            prompt.ids, prompt.image_tokens = self.expand(text, prompt.images)
        else:
            prompt.ids = self.encode(prompt.content)

    def expand(self, text: str, files: tuple[bytes, ...]) -> tuple[list[int], Images]:
        processor = self._processor
        if not self.chat or text.count(processor.mark) != len(files):
            raise InputError(
                f"the chat template must write {processor.mark} once for each image. "
                "Set data.chat_template to one that does, and data.raw=false"
            )
        try:
            return processor.expand(text, files)
        except (ValueError, TypeError) as error:
            raise InputError(f"the model's processor refuses the images: {error}") from error

    @functools.cached_property
    def _processor(self) -> Processor:
        assert self._source  # Or no row would have images.
        return self._source.processor()

    def encode(self, content: str | Messages) -> list[int]:
        """The final ids, cut to `data.max_prompt_tokens` if `data.overlong` asks for it."""
        ids = self._ids(content)
        if len(ids) > self.config.max_prompt_tokens and self.config.overlong.startswith("cut"):
            return self._cut(content)
        return ids

    def text(self, content: str | Messages, with_images: bool = False, **options: Any) -> str:
        if self.chat:
            turns = as_messages(content)
            if with_images or self.needs_parts:
                turns = images.with_parts(turns, with_images)
            try:
                return self.tokenizer.apply_chat_template(turns, **self._options | options)
            except Exception as error:  # A template is a program, and may raise anything.
                raise InputError(
                    f"the chat template raised {type(error).__name__}: {error}. "
                    "Change the messages or data.chat_template"
                ) from error
        if isinstance(content, str):
            return content
        if not self.config.raw:
            raise InputError(
                "the prompt is a list of messages, but the model has no chat template. Set "
                "data.chat_template, or data.raw=true to join the messages' text"
            )
        return "\n\n".join(message["content"] for message in content)

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """A chat template places its own start token; raw text gets the tokenizer's."""
        batch = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        for ids in batch:
            if self._adds_bos and ids[:1] != [self._bos]:
                ids.insert(0, self._bos)
            elif ids[:2] == [self._bos] * 2:
                del ids[0]
        return batch

    def shorten(self, content: str | Messages, keep: int) -> str | Messages:
        """Keep that many characters of the longest message. The template's frame stays whole."""
        if isinstance(content, str):
            left = self.config.overlong == "cut_left"
            return content[max(len(content) - keep, 0) :] if left else content[:keep]
        longest = max(content, key=lambda message: len(message["content"]))
        cut = longest | {"content": self.shorten(longest["content"], keep)}
        return [cut if message is longest else message for message in content]

    def _ids(self, content: str | Messages) -> list[int]:
        return self.tokenize([self.text(content)])[0]

    def _cut(self, content: str | Messages) -> list[int]:
        limit = self.config.max_prompt_tokens
        most = max(len(message["content"]) for message in as_messages(content))
        keep = bisect.bisect_right(
            range(1, min(most, limit * LONGEST_TOKEN)),
            limit,
            key=lambda keep: len(self._ids(self.shorten(content, keep))),
        )
        if not keep:
            raise InputError(f"no cut brings the prompt down to data.max_prompt_tokens={limit}")
        return self._ids(self.shorten(content, keep))


def as_messages(content: str | Messages) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def _chat_template(config: DataConfig) -> str | None:
    template = config.chat_template
    if template and config.raw:
        raise InputError("data.raw=true uses no chat template. Unset it or data.chat_template")
    if not template or "{{" in template:
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"data.chat_template={template}: cannot read the file: {error}") from error

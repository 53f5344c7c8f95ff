"""Loads the rows of SFT, DPO and reward models, and checks and tokenises each once."""

import functools
import itertools
import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlhf.config.inputs import DataConfig
from rlhf.config.modes import PAIRED
from rlhf.data import holdout, sources, unread
from rlhf.data.arrow import without_padding
from rlhf.data.lengths import Gauge
from rlhf.data.prompts import Data, divide
from rlhf.data.render import Renderer
from rlhf.data.replies import Replies, ReplyBuilder, is_reply
from rlhf.data.rows import Prompts, Rows
from rlhf.data.table import Row, Table
from rlhf.data.turns import Marked, Marker
from rlhf.errors import InputError
from rlhf.samples import Messages, Prompt

NO_REPLY, EQUAL = "with no assistant turn", "whose two replies are equal"


@dataclass
class Example(Prompt):
    replies: list[list[Marked]] = field(default_factory=list)
    """The sequences of its one reply, or of the chosen and the rejected."""

    def shown(self, tokenizer: Any, scores: bool = False) -> str:
        """Its text, with the live tokens between double brackets; or the one that is scored."""
        lines = []
        for ids, mask in itertools.chain(*self.replies):
            if scores:
                ids, mask = ids[:-1], mask[1:]
            runs = np.split(ids, np.flatnonzero(np.diff(mask)) + 1)
            texts = map(tokenizer.decode, runs)
            lines.append("".join(f"[[{t}]]" if n % 2 else t for n, t in enumerate(texts)))
        return "\n\n".join(lines)


class ExampleRows(Rows):
    """One table, with every row as an `Example`."""

    builder: ReplyBuilder

    def __init__(self, table: Table, digest: bytes, algorithm: str, marker: Marker) -> None:
        renderer, config = marker.renderer, marker.renderer.config
        self.builder = ReplyBuilder(table, renderer, algorithm in PAIRED)
        self.table, self.digest, self.layout = table, digest, self.builder.layout
        if column := self.layout.images:
            raise InputError(
                f"{table.name}: algorithm={algorithm} trains on text only. To leave the images "
                f"out, set data.hidden_columns=[{column[0]}]"
            )
        self.sees = False
        self._tools = renderer.chat and "tools" in set(table.columns) - set(config.hidden_columns)
        self.config = replace(
            config, hidden_columns=config.hidden_columns + ["tools"] * self._tools
        )
        raw = replace(config, raw=True, chat_template=None, chat_template_args={})
        self._markers = marker, replace(marker, renderer=Renderer(renderer.tokenizer, raw))
        self._scores, self._gauge = algorithm == "reward_model", Gauge(renderer)
        self.examples: list[Example] = []
        self.plain = False
        """Whether any row is running text."""
        for index in range(len(table)):
            try:
                self.examples.append(self._example(index, table.row(index)))
            except (InputError, UnicodeError, json.JSONDecodeError) as error:
                raise InputError(f"{table.origin(index)}: {error}") from error

    def prompt(self, index: int) -> Example:
        return self.examples[index]

    def added_columns(self) -> set[str]:
        return set()

    def notes(self, key: str) -> list[str]:
        replies = " and ".join(map(".".join, self.builder.fields)) or "its assistant turns"
        read = f"{self.describe().partition(', answers')[0]}, replies from {replies}"
        if self.plain:
            read = "running text, to which no chat template is applied"
            read += ". For a reward.model that reads such text, set data.raw=true" * self._scores
        left_out = [
            f"{self.table.origin(index)}: the chat template leaves out the {role} message"
            for role, index in self._gauge.left_out.items()
        ]
        return [*self.table.notes, f"{key}: {read}", *left_out, *unread.notes(self)]

    def _example(self, index: int, row: Row) -> Example:
        content, replies = self.builder.build(row)
        columns = {"data_source": self.layout.columns_of(row).get("data_source")}
        example = Example(self.table.origin(index), content, columns=columns)
        json.dumps(replies, ensure_ascii=False, default=str).encode()  # Half a surrogate pair?
        if replies.plain:
            self.plain, example.content = True, content or replies.turns[0][0]["content"]
        earlier = [turn for turn in content if replies.whole and isinstance(turn, dict)]
        if all(any(map(is_reply, earlier + turns)) for turns in replies.turns):
            if not replies.plain:
                self._gauge.add(index, content)
            example.replies = self._marked(content, replies, row["tools"] if self._tools else None)
        return example

    def _marked(self, prompt: str | Messages, replies: Replies, tools: Any) -> list[list[Marked]]:
        marker = self._markers[replies.plain]
        tools = json.loads(tools or "[]") if isinstance(tools, str) else without_padding(tools)
        if self._scores:
            return [marker.scored(prompt, turns, tools) for turns in replies.turns]
        found = [marker.replies(prompt, turns, replies.whole, tools) for turns in replies.turns]
        if len(found) > 1:
            if any(len(sequences) > 1 for sequences in found):
                raise InputError(
                    "the chat template rewrites earlier turns, so a pair's replies can have only "
                    "one assistant turn each. Cut them, or set data.chat_template"
                )
            start = min(own.prompt_length for (own,) in found)
            for (own,) in found:  # A token may span the seam in only one of them.
                own.mask[start : own.prompt_length] = True
        return found


def load(algorithm: str, marker: Marker, seed: int, args: dict[str, Any] | None = None) -> Data:
    notes: list[str] = []
    read = functools.partial(_read, algorithm, marker, notes, args)
    return divide(marker.renderer.config, seed, read, notes)


def _read(
    algorithm: str, marker: Marker, notes: list[str], args: Any, value: Any, key: str
) -> tuple[Prompts, np.ndarray]:
    """The usable rows, and each one's `prompt_hash`. The others are counted in `notes`."""
    config = marker.renderer.config
    tables = [
        ExampleRows(*read, algorithm, marker) for read in sources.read(value, key, config, args)
    ]
    examples = [example for table in tables for example in table.examples]
    notes += [note for table in tables for note in table.notes(key)]
    origins, kept = defaultdict(list), []
    for index, example in enumerate(examples):
        if done := _fit(example, config, algorithm == "reward_model"):
            origins[done].append(example.origin)
        if example.replies:
            kept.append(index)
    found = [
        f"{key}: {verb} {len(rows)} of {len(examples)} rows {why}: {', '.join(rows[:3])}"
        + ", ..." * (len(rows) > 3)
        for (verb, why), rows in origins.items()
    ]
    if overlong := [note for note in found if note.startswith(f"{key}: found")]:
        raise InputError(
            f"{overlong[0]}. Raise the limit, or set data.overlong to drop or cut_right"
        )
    if not kept:
        raise InputError(". ".join([*found, "No row is left. docs/supervised.md has the layouts"]))
    notes += found
    hashes = [holdout.prompt_hash(examples[index].content) for index in kept]
    return Prompts(list(tables), np.array(kept)), np.array(hashes)


def _fit(example: Example, config: DataConfig, scores: bool) -> tuple[str, str] | None:
    """Cut a row, or empty one that is of no use. Gives what was done to it, and why."""
    replies, limit, done = example.replies, config.max_prompt_tokens + scores, None
    if not replies:
        return "dropped", NO_REPLY
    if any(len(own.ids) > limit for own in itertools.chain(*replies)):
        too_long = f"longer than data.max_prompt_tokens={config.max_prompt_tokens}"
        cut = [
            [Marked(ids[:limit], mask[-limit:] if scores else mask[:limit]) for ids, mask in own]
            for own in replies
        ]
        replies = example.replies = [[one for one in own if one.mask.any()] for own in cut]
        if config.overlong != "cut_right" or not all(replies):
            example.replies = []
            return "found" if config.overlong == "stop" else "dropped", too_long
        done = "cut", too_long
    read = [own[0].ids[: -1 if scores else None] for own in replies]
    if len(read) > 1 and np.array_equal(read[0], read[1]):
        example.replies = []
        return "dropped", EQUAL + " once cut" * bool(done)
    return done

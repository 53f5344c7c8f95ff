"""Checks every row once, and serves rows as prompts."""

import bisect
import copy
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlhf.config.inputs import DataConfig
from rlhf.data import content, sources
from rlhf.data.columns import find_layout, pick
from rlhf.data.lengths import Gauge
from rlhf.data.order import hold_out
from rlhf.data.render import Renderer
from rlhf.data.table import Table
from rlhf.errors import InputError
from rlhf.samples import Prompt


class _Source:
    """A table whose rows are built into prompts on demand."""

    def __init__(self, table: Table, digest: bytes, config: DataConfig, chat: bool) -> None:
        self.table, self.digest, self.config, self.chat = table, digest, config, chat
        self.layout = find_layout(table, config)

    def prompt(self, index: int) -> Prompt:
        row = copy.deepcopy(self.table.row(index))
        return Prompt(
            self.table.origin(index),
            content.build(pick(row, self.layout.prompt), self.config, self.chat),
            self.layout.answer_of(row),
            self.layout.columns_of(row),
        )


class Prompts:
    """The usable rows of one or more tables."""

    def __init__(self, tables: list[_Source], rows: np.ndarray) -> None:
        self._sources = tables
        self._starts = [0, *itertools.accumulate(len(source.table) for source in tables)]
        self._rows = rows
        digests = b"".join(source.digest for source in tables)
        self.fingerprint = hashlib.sha256(digests + rows.astype("<i8").tobytes()).hexdigest()
        """Covers the files' content and the rows in use, but not the files' paths."""

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        row = int(self._rows[index])
        source = bisect.bisect_right(self._starts, row) - 1
        return self._sources[source].prompt(row - self._starts[source])

    def subset(self, mask: np.ndarray) -> "Prompts":
        return Prompts(self._sources, self._rows[mask])


@dataclass
class Data:
    train: Prompts
    """Empty when only `data.val` is given."""
    val: Prompts | None
    notes: list[str]
    """Lines for the user: the columns chosen, and rows dropped, cut or without an answer."""
    unanswered: Prompt | None = None
    """The first row without an answer. A reward that needs one can refuse it before training."""


@dataclass
class _Findings:
    check_answer: Callable[[Any], None] | None
    notes: list[str] = field(default_factory=list)
    unanswered: Prompt | None = None


def load(
    config: DataConfig,
    renderer: Renderer,
    seed: int,
    check_answer: Callable[[Any], None] | None = None,
) -> Data:
    if config.prompt_template and "{prompt}" not in config.prompt_template:
        raise InputError("data.prompt_template must contain {prompt}, where the question goes")
    if config.holdout and config.val is not None:
        raise InputError("data.holdout takes the place of data.val. Set only one of them")
    found = _Findings(check_answer)
    if config.train is None and config.val is not None:
        train = Prompts([], np.empty(0, int))
    else:
        train = _load(config.train, "data.train", config, renderer, found)
    val = None if config.val is None else _load(config.val, "data.val", config, renderer, found)
    if share := config.holdout:
        count = max(1, round(share * len(train))) if share < 1 else int(share)
        if count >= len(train):
            raise InputError(
                f"data.holdout={share:g} leaves none of the {len(train)} rows to train on. Lower it"
            )
        held = hold_out(len(train), count, seed)
        train, val = train.subset(~held), train.subset(held)
        found.notes.append(f"data.holdout: {count} rows are kept for evaluation")
    return Data(train, val, list(dict.fromkeys(found.notes)), found.unanswered)


def _load(
    value: Any, key: str, config: DataConfig, renderer: Renderer, found: _Findings
) -> Prompts:
    tables, masks, overlong = [], [], 0
    for table, digest in sources.read(value, key, config.prompt_key):
        source = _Source(table, digest, config, renderer.chat)
        answer = ".".join(source.layout.answer or ["no column"])
        found.notes += table.notes
        found.notes.append(
            f"{key}: prompts from {'.'.join(source.layout.prompt)}, answers from {answer}"
        )
        rows = _check_rows(source, renderer, found)
        overlong += len(rows)
        mask = np.ones(len(table), bool)
        mask[rows] = config.overlong != "drop"
        tables.append(source)
        masks.append(mask)
    kept = np.concatenate(masks)
    limit = f"data.max_prompt_tokens={config.max_prompt_tokens}"
    if not kept.any():
        raise InputError(f"{key}: every prompt is longer than {limit}. Raise the limit")
    if overlong:
        verb = "dropped" if config.overlong == "drop" else "cut"
        found.notes.append(f"{key}: {verb} {overlong} of {len(kept)} prompts, longer than {limit}")
    return Prompts(tables, np.flatnonzero(kept))


def _check_rows(source: _Source, renderer: Renderer, found: _Findings) -> list[int]:
    """Refuse the first bad row, and return the over-long ones."""
    table, layout, config = source.table, source.layout, source.config
    gauge, unanswered = Gauge(renderer), []
    for index, row in enumerate(table.scan({f[0] for f in (layout.prompt, layout.answer) if f})):
        answer = layout.answer_of(row)
        try:
            gauge.add(index, content.build(pick(row, layout.prompt), config, renderer.chat))
            if found.check_answer and answer is not None:
                found.check_answer(answer)
        except InputError as error:
            raise InputError(f"{table.origin(index)}: {error}") from error
        if answer is None:
            unanswered.append(index)
        if gauge.overlong and config.overlong == "stop":
            break
    gauge.flush()
    overlong = sorted(gauge.overlong)
    if overlong and config.overlong == "stop":
        raise InputError(
            f"{table.origin(overlong[0])}: the rendered prompt has "
            f"{gauge.overlong[overlong[0]] or 'far too many'} tokens, and "
            f"data.max_prompt_tokens={config.max_prompt_tokens}. Raise the limit, or set "
            "data.overlong to drop, cut_left or cut_right"
        )
    if config.overlong == "drop":
        unanswered = [index for index in unanswered if index not in gauge.overlong]
    else:
        _check_cuts(source, renderer, overlong)
    if unanswered:
        first = source.prompt(unanswered[0])
        found.unanswered = found.unanswered or first
        if layout.answer:
            found.notes.append(f"{len(unanswered)} rows have no answer, first {first.origin}")
    if renderer.chat and _is_rendered(source.prompt(0), renderer):
        found.notes.append(
            f"{table.origin(0)} holds the model's special tokens. "
            "If the prompts are already in its chat format, set data.raw=true"
        )
    return overlong


def _check_cuts(source: _Source, renderer: Renderer, rows: list[int]) -> None:
    gauge = Gauge(renderer)
    for row in rows:
        gauge.add(row, renderer.shorten(source.prompt(row).content, 1))
    gauge.flush()
    if gauge.overlong:
        raise InputError(
            f"{source.table.origin(min(gauge.overlong))}: even with its longest message cut away, "
            f"the prompt is longer than data.max_prompt_tokens={source.config.max_prompt_tokens}. "
            "Raise the limit, or set data.overlong=drop"
        )


def _is_rendered(prompt: Prompt, renderer: Renderer) -> bool:
    tokens = renderer.tokenizer.all_special_tokens
    return isinstance(prompt.content, str) and any(token in prompt.content for token in tokens)

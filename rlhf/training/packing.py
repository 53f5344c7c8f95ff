"""Cuts sequences into micro-batches from their headers. Pure functions.

Sequences keep their order, so that neighbours from one group share the pass over their prompt.
"""

import itertools
from typing import Any

from rlhf.samples import Sequence, Size

EVENNESS = 32
"""The largest micro-batch is within one part in so many of the least possible."""
Sequences = list[Sequence]
Shares = list[list[Sequences]]
"""For each rank, its micro-batches. All ranks have equally many; an empty one is a filler."""


class Share(tuple[Sequences, ...]):
    """One rank's micro-batches, as it gets them."""

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain tuples: Ray's pickler would call back into Python for each named one."""
        return _share, ([[(s.id, tuple(s.size), s[2:]) for s in own] for own in self],)


def _share(plain: list[list[Any]]) -> Share:
    return Share([Sequence(id, Size(*size), *rest) for id, size, rest in own] for own in plain)


def cut(
    sequences: Sequences, budget: int, packed: bool, paired: bool = False, room: int = 0
) -> list[Sequences]:
    """Fill micro-batches up to `budget` tokens. A longer sequence, or pair, gets one to itself.

    If they are not `packed`, every sequence costs as much as the longest. A micro-batch may always
    hold `room` tokens after its first prompt, or a long one would be computed for each reply.
    """
    micro_batches: list[Sequences] = []
    current: Sequences = []
    tokens = longest = 0
    last_prompt = None
    for sequence in sequences:
        prompt_length, length, _, prompt_hash = sequence.size
        whole, prompt = prompt_length + length, (sequence.id[0], prompt_hash)
        if packed:
            tokens += length if prompt == last_prompt else whole
        else:
            longest = max(longest, whole)
            tokens = longest * (len(current) + 1)
        full = bool(current) and tokens > max(budget, current[0].size.prompt_length + room)
        if paired and len(current) % 2:
            if full and len(current) > 1:  # Its partner moves on with it.
                micro_batches.append(current := [current.pop()])
                first = current[0].size.prompt_length + current[0].size.length
                longest = max(first, whole)
                tokens = (
                    first + (length if prompt == last_prompt else whole) if packed else 2 * longest
                )
        elif full or not current:
            micro_batches.append(current := [])
            tokens = longest = whole
        current.append(sequence)
        last_prompt = prompt
    return micro_batches


def full_rounds(
    sequences: Sequences, ranks: int, budget: int, packed: bool, paired: bool = False, room: int = 0
) -> tuple[Shares, Sequences]:
    """The rounds in which every rank has a full micro-batch, and the sequences left over."""
    micro_batches = cut(sequences, budget, packed, paired, room)
    ready = max(len(micro_batches) - 1, 0) // ranks * ranks
    rest = [sequence for micro_batch in micro_batches[ready:] for sequence in micro_batch]
    return _deal(micro_batches[:ready], ranks), rest


def all_rounds(
    sequences: Sequences, ranks: int, budget: int, packed: bool, paired: bool = False, room: int = 0
) -> Shares:
    """Every sequence, in the fewest rounds, and in micro-batches about as even as order allows."""
    micro_batches = cut(sequences, budget, packed, paired, room)
    if room and all(sequence.size.prompt_length + room <= budget for sequence in sequences):
        room = 0  # It would only keep short prompts' replies from spreading evenly.
    places = -(-len(micro_batches) // ranks) * ranks
    replies = sum(sequence.size.length for sequence in sequences)
    low, high = replies // max(places, 1) - 1, budget  # No smaller budget can hold them.
    while high - low > max(high // EVENNESS, 1):
        middle = (low + high) // 2
        if len(smaller := cut(sequences, middle, packed, paired, room)) <= places:
            micro_batches, high = smaller, middle
        else:
            low = middle
    return _deal(micro_batches, ranks)


def _deal(micro_batches: list[Sequences], ranks: int) -> Shares:
    """Neighbours go to one rank, which then reads few of the stored parts."""
    count, rounds = len(micro_batches), -(-len(micro_batches) // ranks)
    ends = [-(-count * rank // ranks) for rank in range(ranks + 1)]
    shares = [micro_batches[start:end] for start, end in itertools.pairwise(ends)]
    return [share + [[] for _ in range(rounds - len(share))] for share in shares]

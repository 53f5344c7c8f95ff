"""Cuts sequences into micro-batches from their headers. Pure functions.

Sequences keep their order, so that neighbours from one group share the pass over their prompt.
"""

from rlhf.samples import Sequence

Sequences = list[Sequence]
Share = tuple[Sequences, ...]
"""One rank's micro-batches, as it gets them."""
Shares = list[list[Sequences]]
"""For each rank, its micro-batches. All ranks have equally many; an empty one is a filler."""


def cut(sequences: Sequences, budget: int, packed: bool) -> list[Sequences]:
    """Fill micro-batches up to `budget` tokens. A longer sequence gets one to itself.

    If they are not `packed`, every sequence costs as much as the longest.
    """
    micro_batches: list[Sequences] = []
    current: Sequences = []
    tokens = longest = 0
    for sequence in sequences:
        whole = sequence.size.prompt_length + sequence.size.length
        if packed:
            shares = current and _prompt(current[-1]) == _prompt(sequence)
            tokens += sequence.size.length if shares else whole
        else:
            longest = max(longest, whole)
            tokens = longest * (len(current) + 1)
        if not current or tokens > budget:
            micro_batches.append(current := [])
            tokens = longest = whole
        current.append(sequence)
    return micro_batches


def full_rounds(
    sequences: Sequences, ranks: int, budget: int, packed: bool
) -> tuple[Shares, Sequences]:
    """The rounds in which every rank has a full micro-batch, and the sequences left over."""
    micro_batches = cut(sequences, budget, packed)
    ready = max(len(micro_batches) - 1, 0) // ranks * ranks
    rest = [sequence for micro_batch in micro_batches[ready:] for sequence in micro_batch]
    return _deal(micro_batches[:ready], ranks), rest


def all_rounds(sequences: Sequences, ranks: int, budget: int, packed: bool) -> Shares:
    """Every sequence, with the last round spread as evenly over the ranks as order allows."""
    shares, rest = full_rounds(sequences, ranks, budget, packed)
    if not rest:
        return shares
    low, high = 1, budget
    while low < high:
        middle = (low + high) // 2
        if len(cut(rest, middle, packed)) <= ranks:
            high = middle
        else:
            low = middle + 1
    last = cut(rest, high, packed)
    last += [[] for _ in range(ranks - len(last))]
    return [[*share, micro_batch] for share, micro_batch in zip(shares, last, strict=True)]


def _prompt(sequence: Sequence) -> tuple[int, int]:
    return sequence.id[0], sequence.size.prompt_hash


def _deal(micro_batches: list[Sequences], ranks: int) -> Shares:
    return [micro_batches[rank::ranks] for rank in range(ranks)]

"""Cuts samples into micro-batches from their headers. Pure functions.

Samples keep their order, so that neighbours from one group share the pass over their prompt.
"""

from rlhf.samples import Batch, Sample

Share = tuple[Batch, ...]
"""One rank's micro-batches, as it gets them."""
Shares = list[list[Batch]]
"""For each rank, its micro-batches. All ranks have equally many; an empty one is a filler."""


def cut(samples: Batch, budget: int, packed: bool) -> list[Batch]:
    """Fill micro-batches up to `budget` tokens. A longer sample gets one to itself.

    If they are not `packed`, every sample costs as much as the longest.
    """
    micro_batches: list[Batch] = []
    current: Batch = []
    tokens = longest = 0
    for sample in samples:
        whole = sample.prompt_length + sample.length
        if packed:
            shares = current and _prompt(current[-1]) == _prompt(sample)
            tokens += sample.length if shares else whole
        else:
            longest = max(longest, whole)
            tokens = longest * (len(current) + 1)
        if not current or tokens > budget:
            micro_batches.append(current := [])
            tokens = longest = whole
        current.append(sample)
    return micro_batches


def full_rounds(samples: Batch, ranks: int, budget: int, packed: bool) -> tuple[Shares, Batch]:
    """The rounds in which every rank has a full micro-batch, and the samples left over."""
    micro_batches = cut(samples, budget, packed)
    ready = max(len(micro_batches) - 1, 0) // ranks * ranks
    rest = [sample for micro_batch in micro_batches[ready:] for sample in micro_batch]
    return _deal(micro_batches[:ready], ranks), rest


def all_rounds(samples: Batch, ranks: int, budget: int, packed: bool) -> Shares:
    """Every sample, with the last round spread as evenly over the ranks as order allows."""
    shares, rest = full_rounds(samples, ranks, budget, packed)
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


def _prompt(sample: Sample) -> tuple[int, int]:
    return sample.group, sample.prompt_hash


def _deal(micro_batches: list[Batch], ranks: int) -> Shares:
    return [micro_batches[rank::ranks] for rank in range(ranks)]

"""Cuts samples into micro-batches from their headers. Pure functions.

Samples keep their order, so that neighbours from one group share the pass over their prompt.
"""

from rlhf.samples import Batch, Sample

Shares = list[list[Batch]]
"""For each rank, its micro-batches. All ranks have equally many; an empty one is a filler."""


def added_tokens(sample: Sample, previous: Sample | None, shared_prompts: bool) -> int:
    """What `sample` adds to a micro-batch that ends with `previous`."""
    repeats = shared_prompts and previous is not None and previous.group == sample.group
    return sample.length + (0 if repeats else sample.prompt_length)


def cut(samples: Batch, budget: int, shared_prompts: bool) -> list[Batch]:
    """Fill micro-batches up to `budget` tokens. A longer sample gets one to itself."""
    micro_batches: list[Batch] = []
    tokens, previous = 0, None
    for sample in samples:
        tokens += added_tokens(sample, previous, shared_prompts)
        if previous is None or tokens > budget:
            micro_batches.append([])
            tokens = added_tokens(sample, None, shared_prompts)
        micro_batches[-1].append(sample)
        previous = sample
    return micro_batches


def full_rounds(
    samples: Batch, ranks: int, budget: int, shared_prompts: bool
) -> tuple[Shares, Batch]:
    """The rounds in which every rank has a full micro-batch, and the samples left over."""
    micro_batches = cut(samples, budget, shared_prompts)
    ready = max(len(micro_batches) - 1, 0) // ranks * ranks
    rest = [sample for micro_batch in micro_batches[ready:] for sample in micro_batch]
    return _deal(micro_batches[:ready], ranks), rest


def all_rounds(samples: Batch, ranks: int, budget: int, shared_prompts: bool) -> Shares:
    """Every sample, with the last round spread as evenly over the ranks as order allows."""
    shares, rest = full_rounds(samples, ranks, budget, shared_prompts)
    if not rest:
        return shares
    low, high = 1, budget
    while low < high:
        middle = (low + high) // 2
        if len(cut(rest, middle, shared_prompts)) <= ranks:
            high = middle
        else:
            low = middle + 1
    last = cut(rest, high, shared_prompts)
    last += [[] for _ in range(ranks - len(last))]
    return [[*share, micro_batch] for share, micro_batch in zip(shares, last, strict=True)]


def _deal(micro_batches: list[Batch], ranks: int) -> Shares:
    return [micro_batches[rank::ranks] for rank in range(ranks)]

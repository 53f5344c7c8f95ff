"""How the ranks of one role divide its work."""

from dataclasses import dataclass

from rlhf.config.schema import ActorConfig


@dataclass(frozen=True)
class ParallelDims:
    data: int
    """Ranks, or sets of ranks, that get different micro-batches."""
    sequence: int
    """Ranks that split each micro-batch along its tokens."""

    @classmethod
    def of(cls, config: ActorConfig, ranks: int) -> "ParallelDims":
        return cls(ranks // config.sequence_parallel, config.sequence_parallel)

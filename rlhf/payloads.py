"""Reads samples' payloads from Ray's object store."""

import ray

from rlhf.samples import Batch, Payload


def fetch(samples: Batch) -> list[Payload]:
    """Waits for parts that another worker is still computing."""
    references = list({part for sample in samples for part in sample.parts})
    parts = dict(zip(references, ray.get(references), strict=True))
    return [
        {name: value for part in sample.parts for name, value in parts[part][sample.id].items()}
        for sample in samples
    ]

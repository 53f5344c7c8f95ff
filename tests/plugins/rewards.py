import asyncio
import random


def varied(completion_ids):
    """Differs within nearly every group."""
    return completion_ids[0] % 2 + len(completion_ids) / 10


def parity(completion_ids):
    """Leaves some groups with equal rewards."""
    return completion_ids[0] % 2


async def by_row(answer, completion_ids):
    """The row's number, after a random delay. Odd rows also vary, so DAPO keeps only those."""
    await asyncio.sleep(random.random() / 20)
    return int(answer) + int(answer) % 2 * sum(completion_ids) / 10_000


def failing_sometimes(completion_ids, answer):
    if len(completion_ids) % 3 == 0:
        raise ValueError("cannot score this")
    return int(answer) + sum(completion_ids) / 10_000

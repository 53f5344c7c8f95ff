def varied(completion_ids):
    """Differs within nearly every group."""
    return completion_ids[0] % 2 + len(completion_ids) / 10


def parity(completion_ids):
    """Leaves some groups with equal rewards."""
    return completion_ids[0] % 2

def reward(completion_ids):
    return float(completion_ids[0] % 2)

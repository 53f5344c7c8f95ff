def reward(completion_ids):
    return sum(completion_ids) % 7 / 7

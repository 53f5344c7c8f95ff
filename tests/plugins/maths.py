def ranks(rewards):
    return rewards.argsort().argsort() - (len(rewards) - 1) / 2


def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs


calls = []


def fails_in_step_3(rewards):
    """On one rank only, as a flat group would make it."""
    import torch.distributed

    calls.append(rewards)
    return rewards / 0 if len(calls) > 2 and torch.distributed.get_rank() else rewards

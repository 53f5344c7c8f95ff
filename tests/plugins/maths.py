def ranks(rewards):
    return rewards.argsort().argsort() - (len(rewards) - 1) / 2


def reinforce(tokens):
    return -tokens.advantages * tokens.logprobs

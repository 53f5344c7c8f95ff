# GRPO with generation one step ahead of training, for two GPUs or more. The CPU variant is async.
recipe: grpo_gsm8k
placement: split
rollout:
  max_staleness: 1

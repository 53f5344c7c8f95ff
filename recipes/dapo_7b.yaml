# DAPO for a 7B maths model, for eight 80 GiB GPUs. Needs the vllm, hub and math extras.
# The CPU variant is dapo.
algorithm:
  name: dapo
  minibatches: 16
  overlong_buffer: 512
model:
  path: Qwen/Qwen2.5-Math-7B
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  holdout: 256  # Distinct problems. The data set repeats each, and no copy of these is trained on.
  prompts_per_step: 512
  max_prompt_tokens: 2048
  overlong: drop
reward:
  function: math
rollout:
  samples_per_prompt: 16
  max_new_tokens: 2048
actor:
  backend: fsdp
  warmup_steps: 10
  weight_decay: 0.1
run:
  steps: 200

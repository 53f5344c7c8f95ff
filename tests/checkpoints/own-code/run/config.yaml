algorithm:
  name: grpo
  advantage: own.py:advantage
  loss: own.py:loss
  aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  importance_cap: 2.0
  importance_level: token
  kl_coef: 0.1
  kl_in: loss
  kl_estimator: k3
  kl_target: null
  kl_horizon: 10000
  entropy_coef: 0.0
  minibatches: 1
  epochs: 1
  whiten: false
  gamma: 1.0
  lam: 1.0
  max_refills: null
  overlong_buffer: 0
  overlong_factor: 1.0
  mask_truncated: false
placement:
  name: shared
  sleep: null
  overlap: null
model:
  path: model
  dtype: auto
  lora_rank: 0
  lora_alpha: null
  trust_remote_code: false
data:
  train: prompts.jsonl
  val: prompts.jsonl
  holdout: null
  prompt_key: null
  answer_key: null
  prompts_per_step: 3
  epochs: null
  shuffle: true
  system_prompt: null
  prompt_template: null
  raw: false
  chat_template: null
  chat_template_args: {}
  max_prompt_tokens: 128
  overlong: stop
reward:
  function: reward.py:reward
  weights: null
  model: null
  model_weight: 1.0
  timeout_s: 60.0
  concurrency: 64
  on_error: stop
actor:
  backend: deepspeed
  ranks: 2
  bundles: null
  zero_stage: 2
  shard_size: null
  sequence_parallel: 1
  offload: false
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  warmup_steps: 0
  schedule: constant
  max_grad_norm: 1.0
  micro_batch_tokens: null
  gradient_checkpointing: null
  compile: null
  deepspeed: {}
critic:
  path: null
  bundles: null
  lr: 1.0e-05
  clip: 0.5
  warmup_steps: 0
reference:
  path: null
  bundles: null
  offload: false
rollout:
  engine: auto
  replicas: null
  tensor_parallel: 1
  bundles: null
  memory_fraction: null
  engine_args: {}
  samples_per_prompt: 4
  max_new_tokens: 8
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  max_staleness: 0
  episode: own.py:episode
  tools: []
  max_turns: 4
  tool_timeout_s: 30.0
eval:
  samples_per_prompt: 1
  temperature: 0.0
  top_p: 1.0
  top_k: 0
sync:
  transport: auto
  ray_backend: null
  bucket_mib: 512.0
  max_logprob_gap: 0.5
run:
  dir: /tmp/kept/run
  steps: 2
  seed: 0
  eval_every: 10
  save_every: 50
  keep_checkpoints: 2
  checkpoint_dir: null
  max_restarts: 3
  saved_samples: 256
  loggers: []
  loop: own.py:loop
  dry: false
  stall_s: 1800.0
cluster:
  address: null
  gpus: null
  timeout_s: 600.0
  env: {}
  describe: null

# GRPO with LoRA on the quick-start task. The reference is the actor without its adapters.
model:
  lora_rank: 16
algorithm:
  kl_coef: 0.001
actor:
  lr: 3.0e-4

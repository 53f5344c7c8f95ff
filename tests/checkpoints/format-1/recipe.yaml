algorithm: {name: ppo, kl_coef: 0.1, kl_target: 0.01, kl_horizon: 10}
model: {path: model}
data: {train: prompts.jsonl, prompts_per_step: 3, max_prompt_tokens: 128}
reward: {function: "reward.py:reward"}
rollout: {samples_per_prompt: 2, max_new_tokens: 4, max_staleness: 0}
actor: {lr: 1.0e-2}
critic: {lr: 1.0e-2}
run: {steps: 2}

# GSM8K with a calculator, for a model whose chat template knows tools. The CPU variant is calculator.
recipe: grpo_gsm8k
data:
  max_prompt_tokens: 1024
rollout:
  tools: ["${here}/calculator.py:calculate"]
  max_turns: 6

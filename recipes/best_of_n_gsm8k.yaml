# Fine-tunes on the best of eight replies, for one GPU or more. The CPU variant is best_of_n.
recipe: grpo_gsm8k
algorithm:
  kl_coef: 0.0
run:
  loop: ${here}/best_of_n.py:train

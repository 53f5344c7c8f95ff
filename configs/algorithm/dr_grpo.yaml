# Dr. GRPO: no division by the reward spread or by the length.
name: dr_grpo
advantage: dr_grpo
aggregation: seq-mean-token-sum-norm
kl_coef: 0.0

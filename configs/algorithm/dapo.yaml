# DAPO. Its length penalty depends on the task: set algorithm.overlong_buffer.
name: dapo
clip_high: 0.28
dual_clip: 10.0
kl_coef: 0.0
max_refills: 10

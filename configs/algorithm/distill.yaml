# @package _global_
# On-policy distillation: a token's advantage is the teacher's log-prob less the student's.
algorithm: {name: distill, kl_coef: 1.0, kl_in: advantage, kl_estimator: k1}
reward: {function: null}
eval: {temperature: "${rollout.temperature}"}  # Only then is val/kl a KL divergence.

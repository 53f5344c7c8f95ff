# Group Relative Policy Optimization.
name: grpo

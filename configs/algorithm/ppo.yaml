# PPO with a critic, GAE and the KL penalty in the reward.
name: ppo
advantage: gae
lam: 0.95
whiten: true
kl_in: reward
kl_estimator: k1

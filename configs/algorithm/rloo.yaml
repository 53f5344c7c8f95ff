# REINFORCE with a leave-one-out baseline.
name: rloo
advantage: rloo
kl_in: reward
kl_estimator: k1

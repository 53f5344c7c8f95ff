# REINFORCE++: whitened returns, no critic and no group baseline.
name: reinforce_pp
advantage: reinforce_pp
whiten: true
kl_in: reward
kl_estimator: k1

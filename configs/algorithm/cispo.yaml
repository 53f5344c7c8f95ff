# CISPO: the ratio is a weight, clipped only from above.
name: cispo
loss: cispo
clip_low: 1.0
clip_high: 4.0
kl_coef: 0.0

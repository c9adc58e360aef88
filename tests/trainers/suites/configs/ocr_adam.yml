learning_rate: 0.03
l2: 0.05
clip_norm: 0.5

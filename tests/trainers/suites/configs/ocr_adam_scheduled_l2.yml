learning_rate: 0.03
l2: 0.05
l2_factor_per_step: 0.7

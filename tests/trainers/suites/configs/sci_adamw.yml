optimizer: AdamW
learning_rate: 0.02
options: {weight_decay: 0.5, one_dim_param_no_weight_decay: true}

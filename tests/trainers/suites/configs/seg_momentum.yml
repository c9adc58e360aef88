_base_: seg_base.yml

optimizer: {type: SGD, momentum: 0.9, weight_decay: 0.05}
lr_scheduler: {type: PolynomialDecay, learning_rate: 0.05, end_lr: 0, power: 0.9}

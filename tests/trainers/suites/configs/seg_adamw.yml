_base_: seg_base.yml

optimizer:
  type: AdamW
  weight_decay: 0.5
  custom_cfg: [{name: head, lr_mult: 3.0}, {name: norm, weight_decay_mult: 0.0}]
lr_scheduler: {type: PolynomialDecay, learning_rate: 0.01, end_lr: 0, power: 0.9}

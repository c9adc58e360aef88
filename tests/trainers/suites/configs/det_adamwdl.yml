_BASE_: [det_base.yml]

LearningRate:
  base_lr: 0.005
  schedulers:
    - !CosineDecay {max_epochs: 3}
    - !LinearWarmup {start_factor: 0.3, steps: 2}

OptimizerBuilder:
  optimizer:
    type: AdamWDL
    betas: [0.9, 0.999]
    weight_decay: 0.5
    skip_decay_names: [pos_embed, cls_token]
    # With its layer-wise rates, this release takes Paddle 3.3 for one older than 2.4, and fails on
    # stock too. Without them its _append_optimize_op still runs, and hands on to AdamW's.
    set_param_lr_func: null

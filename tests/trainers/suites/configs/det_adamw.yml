_BASE_: [det_base.yml]

LearningRate:
  base_lr: 0.005
  schedulers:
    - !CosineDecay {max_epochs: 3}
    - !LinearWarmup {start_factor: 0.3, steps: 2}

OptimizerBuilder:
  clip_grad_by_norm: 0.1
  regularizer: false
  optimizer:
    type: AdamW
    weight_decay: 0.5
    # Stock clips each group by its own norm.
    param_groups:
      - {params: [norm, cls_token], weight_decay: 0.0}
      - {params: [patch_embed], learning_rate: 0.1}

_BASE_: [det_base.yml]
use_ema: true

LearningRate:
  base_lr: 0.01
  schedulers:
    - !PiecewiseDecay {gamma: 0.5, milestones: [1]}
    - !LinearWarmup {start_factor: 0.3, steps: 2}

OptimizerBuilder:
  clip_grad_by_norm: 10.0
  regularizer: {type: L2, factor: 0.05}
  optimizer: {type: Momentum, momentum: 0.9}

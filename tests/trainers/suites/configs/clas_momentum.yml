Global:
  device: cpu
  seed: 1
  epochs: 2
  output_dir: output
  save_interval: 1
  print_batch_step: 1
  checkpoints: null
  pretrained_model: null
  eval_during_train: false
  use_visualdl: false

Arch: {name: VisionTransformer, class_num: 4, img_size: 64, embed_dim: 24, depth: 2, num_heads: 2}

Loss:
  Train:
    - CELoss: {weight: 1.0, epsilon: 0.1}

Optimizer:
  name: Momentum
  momentum: 0.9
  regularizer: {name: L2, coeff: 0.05}
  lr: {name: Piecewise, decay_epochs: [1], values: [0.03, 0.02]}

DataLoader:
  Train:
    dataset:
      name: ImageNetDataset
      image_root: ../data
      cls_label_path: ../data/labels.txt
      transform_ops:
        - DecodeImage: {to_rgb: true}
        - NormalizeImage: {order: ""}
    sampler: {name: DistributedBatchSampler, batch_size: 4, shuffle: false, drop_last: false}
    loader: {num_workers: 0, use_shared_memory: false}

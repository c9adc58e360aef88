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
  name: AdamW
  weight_decay: 0.5
  no_weight_decay_name: pos_embed cls_token
  one_dim_param_no_weight_decay: true
  clip_norm: 1.0
  lr: {name: Cosine, learning_rate: 0.005, eta_min: 0.002, warmup_epoch: 1, warmup_start_lr: 0.002}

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

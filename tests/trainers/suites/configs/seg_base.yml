batch_size: 4
iters: 8

model: {type: SmallSegmenter, num_classes: 5}
loss: {types: [{type: RecordedLoss}], coef: [1]}

train_dataset:
  type: Dataset
  mode: train
  dataset_root: ../data
  train_path: ../data/masks.txt
  num_classes: 5
  transforms: [{type: Normalize}]

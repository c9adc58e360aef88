use_gpu: false
epoch: 2
snapshot_epoch: 1
log_iter: 1
save_dir: output
worker_num: 0
metric: COCO
num_classes: 4

architecture: YOLOv3
YOLOv3: {backbone: VisionTransformer, neck: PPYOLOTinyFPN, yolo_head: YOLOv3Head, post_process: null}
VisionTransformer:
  img_size: [64, 64]
  embed_dim: 16
  depth: 2
  num_heads: 2
  out_indices: [1]
  with_fpn: false
  num_fpn_levels: 1
PPYOLOTinyFPN: {detection_block_channels: [8]}
YOLOv3Head: {anchors: [[24, 24]], anchor_masks: [[0]], loss: YOLOv3Loss}
YOLOv3Loss: {downsample: [16]}

TrainDataset: {name: COCODataSet, dataset_dir: ../data, image_dir: ., anno_path: boxes.json,
               data_fields: [image, gt_bbox, gt_class, is_crowd]}
TrainReader:
  batch_size: 4
  shuffle: false
  sample_transforms:
    - Decode: {}
  batch_transforms:
    - NormalizeBox: {}
    - PadBox: {num_max_boxes: 1}
    - BboxXYXY2XYWH: {}
    - NormalizeImage: {}
    - Permute: {}
    - Gt2YoloTarget: {anchors: [[24, 24]], anchor_masks: [[0]], downsample_ratios: [16]}
TestReader: {sample_transforms: []}

# PDNAS on ImageNet (the paper's section 4.1), with the supernet recipe of SPOS:
#   raynas search examples/imagenet-shufflenetv2.yaml --data imagenet/ --address auto --out RUN
space: shufflenetv2
limits: {macs: 345M}
method: pdnas-paper
objectives: [accuracy]
data: {size: 224, centre: 0.875, val_is_test: true, validation: 0.039}  # 50,000 images
training:
  epochs: 120
  batch: 1024
  learning_rate: 0.5
  schedule: linear
  nesterov: false
  weight_decay: 4e-5
  decay_vectors: false
  shift: 0
  flip: true
  crop: 0.08
  jitter: 0.4
scoring: {calibration_images: 1000, validation_images: 1000}
shrinking: {warmup: 0.16667, stages: 5, paths: 1000}  # after 20 epochs, and then every 20
search: {evaluations: 1000, population: 50}

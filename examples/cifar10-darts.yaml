# The published search of DARTS (Liu et al., 2019). For PC-DARTS: method pc-darts, batch 256,
# learning rate 0.1, and 0.0006 for the architecture.
data: cifar10
space: darts
method: darts
training:
  epochs: 50
  batch: 64
  learning_rate: 0.025
  nesterov: false
  weight_decay: 0.0003
  label_smoothing: 0
  flip: true
darts: {order: 2, learning_rate: 0.0003}

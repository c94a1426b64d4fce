epochs: 10

data:
  root: null  # a folder with one sub-folder of images per class; null draws shapes
  size: 32  # images are resized to this many pixels a side
  batch_size: 32  # samples per batch, on each rank
  workers: 0  # loader processes; the result does not depend on it

model:
  dropout: 0.1  # before the last layer
  bug: null  # plant a bug: relu_logits, detach, dead_relu, last_batch or nan_sample

optim:
  lr: 2.0e-3  # the first learning rate of AdamW

epochs: 20

data:
  root: null  # a folder with one sub-folder of images per class; null draws shapes
  size: 32  # images are resized to this many pixels a side, a multiple of 8
  batch_size: 32  # samples per batch, on each rank
  workers: 0  # loader processes; the result does not depend on it

model:
  width: 16  # channels next to the picture; each deeper layer has twice as many

optim:
  lr: 1.0e-3  # Adam's learning rate, in both phases

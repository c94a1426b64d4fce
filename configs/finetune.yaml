epochs: 5
clip_norm: 1.0
ema: 0.95
best:
  metric: val/accuracy

data:
  root: null  # a folder with one sub-folder of images per class; null draws shapes
  size: null  # images are resized to this many pixels a side; null is the model's own size
  batch_size: 32  # samples per batch, on each rank
  workers: 0  # loader processes; the result does not depend on it

model:
  name: facebook/dinov2-small  # a Transformers or timm model on the Hugging Face hub, or a folder

optim:
  lr: 2.0e-5  # AdamW's learning rate for the pretrained layers; timm's resnet18.a1_in1k wants about 2e-3
  head_lr: 1.0e-3  # and for the new last layer
  warmup: 20  # steps to reach them; they then fall as 1 / sqrt(step)

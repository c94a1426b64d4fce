epochs: 1
clip_norm: 1.0
data:
  file: null # a UTF-8 text file; its last twentieth is held out for validation
  length: 128 # tokens per sample
  batch_size: 4 # samples per batch, on each rank
model:
  name: distilbert/distilgpt2 # a name on the Hugging Face hub, or a folder
optim:
  lr: 5e-5 # AdamW's learning rate
  warmup: 10 # steps to reach it

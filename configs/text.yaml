epochs: 1
clip_norm: 1.0
data:
  file: null # UTF-8 text, or a .jsonl file of prompts and answers; a twentieth is held out for validation
  pairs: null # true: the file holds prompts and answers; false: text; null goes by its name
  length: 128 # tokens per sample; for a prompt with its answer, the most
  batch_size: 4 # samples per batch, on each rank
model:
  name: distilbert/distilgpt2 # a name on the Hugging Face hub, or a folder
  lora: null # train only a LoRA adapter of this rank, such as 8
optim:
  lr: 5e-5 # AdamW's learning rate; LoRA wants about 5e-4
  warmup: 10 # steps to reach it

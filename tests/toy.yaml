epochs: 2
report: false
data:
  size: 100
  batch_size: 8
  workers: 0
  order: shuffle # or weighted, buckets, distributed, stream, stateful
  fault: null # what is wrong with the faulty sample
  faulty: 37
model:
  width: 16
  norm: true
  bug: null
optim:
  kind: adam
  lr: 0.01

# The resolved settings of a trainkit run.
recipe: stored_recipe.py
run_dir: run
seed: 0
max_steps: 14
epochs: null
accumulate: 1
clip_norm: null
precision: 'no'
compile: false
deterministic: false
verbose: 0
debug: true
validate_every: null
val_batches: null
log_every: 20
report: true
resume: null
resume_step: null
replay: null
refetch: false
on_failure: stop
max_skips: 10
skip_samples: []
detect_anomaly: false
stall_after: 300.0
checkpoint:
  every: 2
  minutes: 5.0
  keep: 1
checks:
  ignore:
  - non-finite-sample
  strict: false
  budget: 60.0
  on_resume: false
data:
  faulty: 12
model: {}
optim: {}
explain: null

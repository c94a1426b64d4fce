data:
  faulty: null # the index of a sample whose label is out of range
model:
  kill_at: null # the step after which every hidden unit is dead

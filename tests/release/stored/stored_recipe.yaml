data:
  faulty: null # the index of a sample to turn into NaN

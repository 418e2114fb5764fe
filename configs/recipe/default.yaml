# @package _global_
# For hospitals that differ in scanners and classes. docs/settings.md gives the reasons.
recipe:
  name: default
  batch_size: 32
  learning_rate: 2.0e-4
  dropout: [0.6, 0.3]
  augmentation: shift
  frozen_stages: 4
  freeze_statistics: true
  fitted_head: true
  class_weights: true
smoothing: 0.6

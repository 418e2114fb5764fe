# @package _global_
# For hospitals that differ in scanners and classes. docs/settings.md gives the reasons.
recipe:
  name: default
  within_site: true
  min_steps: 24
  scale_rate: true
  max_steps: 1000
  keep_optimizer: true
  learning_rate: 2.0e-4
  head_rate: 3.0
  schedule: cosine
  dropout: [0.3, 0.3]
  augmentation: varied
  frozen_stages: 4
  freeze_statistics: true
  lung_crop: true
  keep_by: auroc

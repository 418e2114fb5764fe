# @package _global_
# The pipeline for imbalanced data: no class weights and no resampling. `flwr-sim tune` searches for the rates.
recipe:
  name: imbalance
  optimizer: sgd
  learning_rate: 0.01
  cycle_rounds: 4
  keep_optimizer: true
  augmentation: crop
  normalise_by: films
  folds: 5
  keep_by: auprc
  stop_patience: 5
model:
  head: linear
rounds: 8
calibrate: false

# @package _global_
# Luz et al.'s training, with one round for each epoch. Only the copies that fill a class up are augmented.
recipe:
  name: paper
  batch_size: 10
  keep_optimizer: true
  plateau_patience: 2
  training_set: balanced
  augmentation: none
rounds: 8
calibrate: false
threshold: none

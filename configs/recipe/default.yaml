# For hospitals that differ in scanners and classes. docs/recipes.md gives the reason for each line.
name: default
dropout: [0.2, 0.2]
augmentation: scanner
crop: 0.08
frozen_stages: 4
freeze_statistics: true
fitted_head: true
class_weights: true

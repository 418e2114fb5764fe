# Luz et al.'s training, with one round for each epoch.
name: paper
batch_size: 10
keep_optimizer: true
plateau_patience: 2

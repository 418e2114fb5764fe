# `published` is AU-PRC, AU-ROC and specificity at 98% recall, in percent.
title: A pipeline for imbalanced data
settings: [recipe=imbalance, "classes=[non-covid,covid-19]", rounds=30, partition=pooled]
training_films: {non-covid: 2000, covid-19: 84}
test_films: {non-covid: 3000, covid-19: 100}
departures:
  - Backbones are built with timm, and any ImageNet weights are timm's.
  - The search space, five folds, the limit of 30 epochs and the patience of 5 are our choices.
  - Folds and the 80 / 20 split are by patient.
  - The settings are the median of the best quarter of the sound trials, where the paper reads its plots by eye.
tables:
  final:
    title: On the test set
    rows:
      resnet50: {name: ResNet50, settings: [model=resnet50], published: [97.7, 99.4, 97.53]}
      nasnet:
        name: NASNet-A-Mobile
        settings: [model=nasnet]
        published: [96.3, 99.6, 97.60]
        departure: >-
          The paper's NASNet-A-Mobile starts from ImageNet weights, which timm does not have. Ours starts from random
          weights unless model.weights names a file.
      mnasnet:
        name: MnasNet, a substitute for NASNet-A-Mobile
        settings: [model=mnasnet]
        published: [96.3, 99.6, 97.60]
        departure: MnasNet 1.0 is not in the paper. It is a mobile model like NASNet-A-Mobile, for which timm has ImageNet weights.
      xception: {name: Xception, settings: [model=xception], published: [90.0, 98.1, 86.00]}

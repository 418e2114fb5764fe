# @package _global_
# Plain FedAvg: every recipe setting at its default, and the likeliest class is predicted.
recipe:
  name: fedavg
calibrate: false
threshold: none

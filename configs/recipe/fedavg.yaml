# @package _global_
# Plain FedAvg: what a recipe is where its file says nothing, and the likeliest class is predicted.
recipe:
  name: fedavg
rounds: 8
calibrate: false
threshold: none

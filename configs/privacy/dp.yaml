# @package _global_
# Private training has a schedule of its own, which was chosen for 40 steps.
privacy:
  mode: dp
  epsilon: 8
rounds: 8

# @package _global_
partition:
  by: even

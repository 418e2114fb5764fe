# @package _global_
partition:
  by: pooled

# @package _global_
partition:
  by: column

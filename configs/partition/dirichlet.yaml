# @package _global_
partition:
  by: dirichlet

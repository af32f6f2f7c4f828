# @package _global_
# Minari's Hopper log. Needs the download and mujoco extras. Add policy=... to evaluate your own.
dataset: mujoco/hopper/medium-v0
policy: clone
log:
  download: true

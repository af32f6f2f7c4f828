# @package _global_
# Minari's HalfCheetah log. Needs the download and mujoco extras. Add policy=... to evaluate your own.
dataset: mujoco/halfcheetah/medium-v0
policy: clone
log:
  download: true

# @package _global_
# D4RL's 25 human demonstrations of opening a door. Needs the download extra.
dataset: D4RL/door/human-v2
policy: clone
log:
  download: true

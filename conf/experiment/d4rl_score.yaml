# @package _global_
# The undiscounted return of 1,000 steps, and D4RL's normalised score if the log has reference scores.
gamma: 1
horizon: 1000

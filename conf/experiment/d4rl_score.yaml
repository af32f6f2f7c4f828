# @package _global_
# The undiscounted return up to the step limit, and D4RL's normalised score if the log has reference scores.
gamma: 1
horizon: env

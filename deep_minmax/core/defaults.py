"""Defaults that the Python API and the command share."""

GAMMA = 0.99
ESTIMATOR = "minimax"
DEVICE = "auto"
STARTS = "log"
ROLLOUT_EPISODES = 200

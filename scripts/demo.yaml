# `make demo` collects a log from these policies with noise, then evaluates them without it.
env: Pendulum-v1
policy:
  swing_up: scripts/pendulum_policies.py:swing_up
  slow_swing_up: scripts/pendulum_policies.py:slow_swing_up
  coast: scripts/pendulum_policies.py:coast
  brake: scripts/pendulum_policies.py:brake
collect:
  steps: 40000
  noise: [0.3, 0.6]

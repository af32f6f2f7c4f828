job: evaluate
dataset: discrete.npz
policy: policies.py:right
out: null
overwrite: false
gamma: 0.5
horizon: null
starts: log
env: null
encoder: null
rollouts: 0
intervals: false
self_check: false
seed: 0
device: auto
reduced_precision: true
estimator:
  name: model
  steps: 20
  batch: 256
  width: 256
  learning_rate: 0.001
  members: 2
  episodes: 1024
compare: []
runs: []
log:
  download: false
  columns:
    observation: null
    action: null
    reward: null
    next_observation: null
    terminated: null
    truncated: null
    done: null
    episode: null
    step: null
    probability: null
    log_probability: null
  done: auto
  time_limit: null
  jumps: auto
  action_kind: auto
  observation_kind: auto
  n_actions: null
  action_range: null
  separator: null
  decimal: null
  thousands: null
  encoding: utf-8-sig
policy_options:
  deterministic: null
  noise: 0.0
  clip: false
  vecnormalize: null
  trust_code: false
collect:
  steps: 100000
  noise:
  - 0.0
fqi:
  steps: null
  batch: 256
  width: 128
  learning_rate: 0.004
  candidates: 16

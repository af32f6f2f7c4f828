# The settings and their defaults are the dataclasses in deep_minmax/command/config.py, and the options of
# `estimator` are the presets in deep_minmax/estimators/settings.py.
defaults:
  - base
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  job:
    chdir: false

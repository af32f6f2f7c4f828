# Jobs side by side on this machine. joblib divides the cores' threads among them.
defaults:
  - joblib
  - _self_

n_jobs: 2 # Each job holds its own copy of the log.

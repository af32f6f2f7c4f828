# @package _global_
# For a log without a simulator: two other estimators, and the self-check.
compare: [fqe, model]
self_check: true

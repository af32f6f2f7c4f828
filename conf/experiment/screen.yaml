# @package _global_
# Estimates alone, to shortlist many checkpoints. Nothing checks that the log covers them.
intervals: false
rollouts: 0

# One Slurm array task per job. A task that runs out of time is requeued, and resumes from its checkpoint.
defaults:
  - submitit_slurm
  - _self_

cpus_per_task: 4
mem_gb: 16
timeout_min: 120
max_num_timeout: 3

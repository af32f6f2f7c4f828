# Jobs on a Ray cluster that is already running, and that shares this folder.
defaults:
  - ray
  - _self_

ray:
  init:
    address: auto
    object_store_memory: null # The launcher would set this, and Ray refuses it for an existing cluster.
  remote:
    num_cpus: 2

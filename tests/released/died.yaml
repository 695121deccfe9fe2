cluster: { gpu: h100-sxm, nodes: 2, gpus_per_node: 2 }
env: { RINGWRIGHT_MAX_CHANNELS: 2, RINGWRIGHT_POOL: 0 }
workload:
  - all_reduce: { size: 1KiB }
  - all_reduce: { size: 64MiB }
faults:
  - kill: { rank: 3, at: 1ms }
  - slow_link: { node: 1, nic: 0, factor: 0.5 }

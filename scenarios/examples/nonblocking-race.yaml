# Incident: NCCL 2.26 loses a launch in non-blocking mode, now and then; try --seeds 200.
cluster: { gpu: h100-sxm, gpus_per_node: 2 }
library: nccl-2.26
nonblocking: true
workload:
  - repeat:
      times: 1000
      steps:
        - compute: 1ms
        - all_reduce: { size: 1MiB }

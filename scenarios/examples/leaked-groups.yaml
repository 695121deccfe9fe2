# Incident: RCCL runs out of memory when one-rank groups are dropped but never destroyed.
cluster: { gpu: rx-9060-xt, gpus_per_node: 2 }
library: rccl
workload:
  - repeat:
      times: 8
      steps:
        - group: { name: pair, size: 2 }
        - repeat:
            times: 7
            steps:
              - group: { name: alone, size: 1 }
              - forget: alone
        - all_reduce: { size: 4MiB, group: pair }
        - forget: pair

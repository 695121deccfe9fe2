# Jitter, a straggler and occasional slow NICs; try it with --seeds 200.
cluster: { preset: dgx-a100, nodes: 4 }
library: nccl
faults:
  - jitter: { compute: { lognormal: { median: 1, sigma: 0.05 } }, launch: { exponential: 5us } }
  - straggler: { rank: random, factor: { uniform: [1, 1.3] } }
  - slow_link: { node: any, nic: any, probability: 0.01, factor: 0.5 }
workload:
  - repeat:
      times: 20
      steps:
        - compute: 10ms
        - all_reduce: { size: 512MiB, dtype: bf16 }

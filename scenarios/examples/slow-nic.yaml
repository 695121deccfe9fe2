# One NIC at half speed among 4,096 holds back a ring all-reduce on NCCL.
cluster: { preset: dgx-h100, nodes: 512 }
library: nccl-2.27
env: { NCCL_ALGO: Ring }
faults:
  - slow_link: { node: 7, nic: 3, factor: 0.5 }
workload:
  - all_reduce: { size: 16GiB, dtype: bf16 }

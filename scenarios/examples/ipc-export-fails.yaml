# Incident: RCCL fails to start where the driver offers peer access but cannot export a handle.
cluster: { gpu: mi100, gpus_per_node: 2, interconnect: pcie }
library: rccl-2.20
quirks: [ipc-export-fails]
workload:
  - all_reduce: { size: 128MiB }

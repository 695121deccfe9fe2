# Incident: a graph capture poisons NCCL 2.21's work queue, which hangs thousands of calls later.
cluster: { gpu: h100-sxm, gpus_per_node: 2 }
library: nccl-2.21
workload:
  - repeat: { times: 2, steps: [ { all_reduce: { size: 200000, dtype: bf16 } } ] }
  - capture: { name: large, steps: [ { all_reduce: { size: 200000, dtype: bf16 } } ] }
  - repeat:
      times: 100000
      steps:
        - all_reduce: { size: 98000, dtype: bf16 }

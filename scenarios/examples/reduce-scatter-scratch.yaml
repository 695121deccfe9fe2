# Incident: oneCCL 2021.12 keeps an input-sized buffer for every reduce-scatter across nodes.
cluster: { preset: aurora, nodes: 2 }
library: oneccl-2021.12
workload:
  - alloc: { name: tensors, size: 2134MiB }
  - repeat:
      times: 100
      steps:
        - reduce_scatter: { size: 2147483616, dtype: bf16 }

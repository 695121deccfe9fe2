# Ten training steps on one 8-GPU machine: two tensor-parallel groups of four, data-parallel across them.
cluster: { gpus_per_node: 8, gpu: h100-sxm }
workload:
  - alloc: { name: weights, size: 256MiB }
  - group: { name: tp, size: 4 }
  - group: { name: dp, stride: 4 }
  - repeat:
      times: 10
      steps:
        - compute: 2ms
        - all_gather: { size: 16MiB, dtype: bf16, group: tp }
        - reduce_scatter: { size: 16MiB, dtype: bf16, group: tp }
        - all_reduce: { size: 64MiB, dtype: bf16, op: avg, group: dp }
        - all_reduce: { size: 4 }
expect: { max_library_memory: 128MiB, max_leaked: 0 }

# Sharded training on two machines, with communication on a stream of its own.
cluster:
  nodes: 2
  gpus_per_node: 8
  gpu: h100-sxm
  network: { kind: infiniband, nics_per_node: 8, speed: 400Gb/s }
workload:
  - repeat:
      times: 4
      steps:
        - all_gather: { size: 32MiB, dtype: bf16, stream: network }
        - compute: 1ms
        - wait: { stream: network, for: main }
        - reduce_scatter: { size: 64MiB, op: avg, stream: network }
  - all_to_all: { size: 16MiB, dtype: bf16 }

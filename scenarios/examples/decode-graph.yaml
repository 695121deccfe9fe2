# Token generation on four GPUs: small all-reduces, captured once and replayed.
cluster: { gpus_per_node: 4, gpu: h100-sxm }
launch: thread-per-gpu
workload:
  - capture:
      name: token
      steps:
        - repeat:
            times: 32
            steps:
              - compute: 100us
              - all_reduce: { size: 16KiB, dtype: bf16 }
  - repeat:
      times: 20
      steps:
        - replay: token

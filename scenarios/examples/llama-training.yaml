# One step of Llama-3 70B on 64 H100s; `ringwright plan` finds other layouts.
cluster: { preset: dgx-h100, nodes: 8 }
library: nccl
workload:
  - training: { model: llama-3-70b, tp: 8, pp: 2, zero: 1, seq_len: 8192, micro_batch: 1, global_batch: 256 }

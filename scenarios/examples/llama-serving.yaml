# Llama-3 70B served on four H100s: what is left for the KV cache?
cluster: { gpu: h100-sxm, gpus_per_node: 4 }
library: nccl
workload:
  - inference: { model: llama-3-70b, tp: 4, max_tokens: 8192 }

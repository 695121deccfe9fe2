# Models by name, with the keys and values of their makers' published `config.json`.
llama-3-8b: { hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8, intermediate_size: 14336, vocab_size: 128256 }
llama-3-70b: { hidden_size: 8192, num_hidden_layers: 80, num_attention_heads: 64, num_key_value_heads: 8, intermediate_size: 28672, vocab_size: 128256 }
llama-3-405b: { hidden_size: 16384, num_hidden_layers: 126, num_attention_heads: 128, num_key_value_heads: 8, intermediate_size: 53248, vocab_size: 128256 }
mixtral-8x7b: { hidden_size: 4096, num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8, intermediate_size: 14336, vocab_size: 32000, num_local_experts: 8, num_experts_per_tok: 2 }
deepseek-v3:
  hidden_size: 7168
  num_hidden_layers: 61
  num_attention_heads: 128
  intermediate_size: 18432
  vocab_size: 129280
  first_k_dense_replace: 3
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
# The next ones leave out what equals their type's default.
qwen3-30b-a3b: { model_type: qwen3_moe, hidden_size: 2048, num_hidden_layers: 48, head_dim: 128 }
qwen3-235b-a22b: { model_type: qwen3_moe, hidden_size: 4096, num_hidden_layers: 94, num_attention_heads: 64, head_dim: 128, intermediate_size: 12288, moe_intermediate_size: 1536 }
gpt-oss-20b: { model_type: gpt_oss, hidden_size: 2880, num_hidden_layers: 24, num_local_experts: 32, quantization_config: &mxfp4 { quant_method: mxfp4, modules_to_not_convert: [model.layers.*.self_attn] } }
gpt-oss-120b: { model_type: gpt_oss, hidden_size: 2880, num_hidden_layers: 36, quantization_config: *mxfp4 }
llama-4-scout: { model_type: llama4_text, hidden_size: 5120, num_hidden_layers: 48 }
llama-4-maverick: { model_type: llama4_text, hidden_size: 5120, num_hidden_layers: 48, num_local_experts: 128, interleave_moe_layer_step: 2 }
kimi-k2: { model_type: kimi_k2, hidden_size: 7168, num_hidden_layers: 61, num_attention_heads: 64, vocab_size: 163840, n_routed_experts: 384, first_k_dense_replace: 1, quantization_config: { quant_method: fp8 } }

# The model types that are understood, with the defaults that `transformers` 5.27 gives the keys which
# decide a model's size. `features` says what a type's code does and its config does not state:
#   ungated            feed-forward blocks have two matrices, not three
#   learned_positions  an embedding has a row for each position
#   gated_attention    attention has a gate as wide as its queries
#   mamba, mamba2      layers without attention have this state-space block
#   parallel_mixers    each layer has both attention and the state-space block
#   single_blocks      a layer has one block, and no feed-forward block after it
apertus:
  { vocab_size: 131072, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
    features: [ungated] }
bamba:
  { vocab_size: 128000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 8, mamba_n_heads: 128, mamba_n_groups: 1, mamba_d_state: 256, mamba_d_conv: 4,
    mamba_expand: 2, features: [mamba2] }
bloom:
  { vocab_size: 250880, hidden_size: 64, n_layer: 2, n_head: 8, tie_word_embeddings: true, features: [ungated] }
cohere:
  { vocab_size: 256000, hidden_size: 8192, intermediate_size: 22528, num_hidden_layers: 40, num_attention_heads: 64,
    tie_word_embeddings: true }
cohere2:
  { vocab_size: 256000, hidden_size: 8192, intermediate_size: 22528, num_hidden_layers: 40, num_attention_heads: 64,
    tie_word_embeddings: true, sliding_window: 4096, sliding_window_pattern: 4 }
deepseek_v2:
  { vocab_size: 102400, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32,
    kv_lora_rank: 512, q_lora_rank: 1536, n_routed_experts: 64, n_shared_experts: 2, qk_nope_head_dim: 128,
    qk_rope_head_dim: 64, v_head_dim: 128, moe_intermediate_size: 1407 }
deepseek_v3: &deepseek_v3
  { vocab_size: 129280, hidden_size: 7168, intermediate_size: 18432, moe_intermediate_size: 2048,
    num_hidden_layers: 61, num_attention_heads: 128, num_key_value_heads: 128, n_shared_experts: 1,
    n_routed_experts: 256, kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64, v_head_dim: 128,
    qk_nope_head_dim: 128, num_experts_per_tok: 8, first_k_dense_replace: 3 }
deepseek_v32:
  { vocab_size: 129280, hidden_size: 7168, intermediate_size: 18432, moe_intermediate_size: 2048,
    num_hidden_layers: 61, num_attention_heads: 128, num_key_value_heads: 128, n_shared_experts: 1,
    n_routed_experts: 256, kv_lora_rank: 512, q_lora_rank: 1536, qk_rope_head_dim: 64, v_head_dim: 128,
    qk_nope_head_dim: 128, num_experts_per_tok: 8, index_head_dim: 128, index_n_heads: 64, head_dim: 64,
    first_k_dense_replace: 3 }
ernie4_5:
  { vocab_size: 103424, hidden_size: 1024, intermediate_size: 3072, num_hidden_layers: 18, num_attention_heads: 16,
    num_key_value_heads: 2, tie_word_embeddings: true, head_dim: 128 }
ernie4_5_moe:
  { vocab_size: 103424, hidden_size: 2560, intermediate_size: 12288, num_hidden_layers: 28, num_attention_heads: 20,
    num_key_value_heads: 4, tie_word_embeddings: true, moe_intermediate_size: 1536, moe_k: 6, moe_num_experts: 64,
    moe_num_shared_experts: 2, moe_layer_start_index: 1, moe_layer_interval: 1 }
exaone4:
  { vocab_size: 102400, hidden_size: 4096, intermediate_size: 16384, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 32, sliding_window: 4096, sliding_window_pattern: 4 }
falcon:
  { vocab_size: 65024, hidden_size: 4544, num_hidden_layers: 32, num_attention_heads: 71, multi_query: true,
    tie_word_embeddings: true, features: [ungated] }
falcon_h1:
  { vocab_size: 128000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 8, mamba_d_ssm: 1024, mamba_n_heads: 128, mamba_n_groups: 1, mamba_d_state: 256,
    mamba_d_conv: 4, mamba_expand: 2, features: [mamba2, parallel_mixers] }
gemma:
  { vocab_size: 256000, hidden_size: 3072, intermediate_size: 24576, num_hidden_layers: 28, num_attention_heads: 16,
    num_key_value_heads: 16, head_dim: 256, tie_word_embeddings: true }
gemma2:
  { vocab_size: 256000, hidden_size: 2304, intermediate_size: 9216, num_hidden_layers: 26, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, tie_word_embeddings: true, sliding_window: 4096,
    sliding_window_pattern: 2 }
gemma3_text:
  { vocab_size: 262208, hidden_size: 2304, intermediate_size: 9216, num_hidden_layers: 26, num_attention_heads: 8,
    num_key_value_heads: 4, head_dim: 256, tie_word_embeddings: true, sliding_window: 4096,
    sliding_window_pattern: 6 }
glm:
  { vocab_size: 151552, hidden_size: 4096, intermediate_size: 13696, num_hidden_layers: 40, num_attention_heads: 32,
    num_key_value_heads: 2, head_dim: 128 }
glm4:
  { vocab_size: 151552, hidden_size: 4096, intermediate_size: 13696, num_hidden_layers: 40, num_attention_heads: 32,
    num_key_value_heads: 2, head_dim: 128 }
glm4_moe:
  { vocab_size: 151552, hidden_size: 4096, intermediate_size: 10944, num_hidden_layers: 46, num_attention_heads: 96,
    num_key_value_heads: 8, moe_intermediate_size: 1408, num_experts_per_tok: 8, n_shared_experts: 1,
    n_routed_experts: 128, first_k_dense_replace: 1 }
glm4_moe_lite:
  { vocab_size: 154880, hidden_size: 2048, intermediate_size: 10240, moe_intermediate_size: 1536,
    num_hidden_layers: 47, num_attention_heads: 20, num_key_value_heads: 20, n_shared_experts: 1,
    n_routed_experts: 64, kv_lora_rank: 512, q_lora_rank: 768, qk_rope_head_dim: 64, v_head_dim: 256,
    qk_nope_head_dim: 192, num_experts_per_tok: 4, first_k_dense_replace: 1 }
gpt2:
  { vocab_size: 50257, n_positions: 1024, n_embd: 768, n_layer: 12, n_head: 12, tie_word_embeddings: true,
    features: [ungated, learned_positions] }
gpt_bigcode:
  { vocab_size: 50257, n_positions: 1024, n_embd: 768, n_layer: 12, n_head: 12, multi_query: true,
    tie_word_embeddings: true, features: [ungated, learned_positions] }
gpt_neox:
  { vocab_size: 50432, hidden_size: 6144, num_hidden_layers: 44, num_attention_heads: 64, intermediate_size: 24576,
    features: [ungated] }
gpt_oss:
  { num_hidden_layers: 36, num_local_experts: 128, vocab_size: 201088, hidden_size: 2880, intermediate_size: 2880,
    head_dim: 64, num_attention_heads: 64, num_key_value_heads: 8, sliding_window: 128, num_experts_per_tok: 4,
    sliding_window_pattern: 2 }
gptj:
  { vocab_size: 50400, n_embd: 4096, n_layer: 28, n_head: 16, features: [ungated] }
granite:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32 }
granitemoe:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32,
    num_local_experts: 8, num_experts_per_tok: 2 }
granitemoehybrid:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32,
    num_local_experts: 8, num_experts_per_tok: 2, shared_intermediate_size: 1024, mamba_n_heads: 128,
    mamba_n_groups: 1, mamba_d_state: 256, mamba_d_conv: 4, mamba_expand: 2, features: [mamba2] }
granitemoeshared:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32,
    num_local_experts: 8, num_experts_per_tok: 2 }
hunyuan_v1_dense:
  { vocab_size: 290943, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32 }
jamba:
  { vocab_size: 65536, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 8, num_experts_per_tok: 2, num_experts: 16, expert_layer_period: 2, expert_layer_offset: 1,
    attn_layer_period: 8, attn_layer_offset: 4, mamba_d_state: 16, mamba_d_conv: 4, mamba_expand: 2,
    features: [mamba] }
llama:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32 }
llama4_text:
  { vocab_size: 202048, hidden_size: 5120, intermediate_size: 8192, intermediate_size_mlp: 16384,
    num_hidden_layers: 48, num_attention_heads: 40, num_key_value_heads: 8, head_dim: 128, num_experts_per_tok: 1,
    num_local_experts: 16, interleave_moe_layer_step: 1, no_rope_layer_interval: 4, attention_chunk_size: 8192,
    n_shared_experts: 1 }
mamba2:
  { num_heads: 128, head_dim: 64, vocab_size: 32768, hidden_size: 4096, state_size: 128, num_hidden_layers: 64,
    expand: 2, conv_kernel: 4, n_groups: 8, features: [mamba2, single_blocks] }
minimax_m2:
  { vocab_size: 200064, hidden_size: 3072, intermediate_size: 1536, num_hidden_layers: 62, num_attention_heads: 48,
    num_key_value_heads: 8, head_dim: 128, num_experts_per_tok: 8, num_local_experts: 256 }
ministral:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 8, sliding_window: 4096 }
ministral3:
  { vocab_size: 131072, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 34, num_attention_heads: 32,
    num_key_value_heads: 8, head_dim: 128 }
mistral:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 8, sliding_window: 4096 }
mixtral:
  { vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 8, num_experts_per_tok: 2, num_local_experts: 8 }
mpt:
  { d_model: 2048, n_heads: 16, n_layers: 24, vocab_size: 50368, tie_word_embeddings: true, features: [ungated] }
nemotron:
  { vocab_size: 256000, hidden_size: 6144, intermediate_size: 24576, num_hidden_layers: 32, num_attention_heads: 48,
    features: [ungated] }
nemotron_h:
  { vocab_size: 131072, hidden_size: 4096, num_attention_heads: 32, num_key_value_heads: 8, head_dim: 128,
    intermediate_size: 21504, ssm_state_size: 128, mamba_num_heads: 128, mamba_head_dim: 64, n_groups: 8,
    conv_kernel: 4, expand: 2, n_routed_experts: 8, n_shared_experts: 1, moe_intermediate_size: 7688,
    moe_shared_expert_intermediate_size: 7688, num_experts_per_tok: 2, features: [ungated, mamba2, single_blocks] }
olmo:
  { vocab_size: 50304, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32 }
olmo2:
  { vocab_size: 50304, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32 }
olmo3:
  { vocab_size: 50304, hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32, num_attention_heads: 32,
    sliding_window: 4096, sliding_window_pattern: 4 }
olmoe:
  { vocab_size: 50304, hidden_size: 2048, intermediate_size: 2048, num_hidden_layers: 16, num_attention_heads: 16,
    num_experts_per_tok: 8, num_experts: 64 }
opt:
  { vocab_size: 50272, hidden_size: 768, num_hidden_layers: 12, ffn_dim: 3072, max_position_embeddings: 2048,
    num_attention_heads: 12, tie_word_embeddings: true, features: [ungated, learned_positions] }
phi:
  { vocab_size: 51200, hidden_size: 2048, intermediate_size: 8192, num_hidden_layers: 24, num_attention_heads: 32,
    features: [ungated] }
phi3:
  { vocab_size: 32064, hidden_size: 3072, intermediate_size: 8192, num_hidden_layers: 32, num_attention_heads: 32 }
phimoe:
  { vocab_size: 32064, hidden_size: 4096, intermediate_size: 6400, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 8, num_experts_per_tok: 2, num_local_experts: 16 }
qwen2:
  { vocab_size: 151936, hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 32, use_sliding_window: false, sliding_window: 4096, max_window_layers: 28 }
qwen2_5_vl_text:
  { vocab_size: 152064, hidden_size: 8192, intermediate_size: 29568, num_hidden_layers: 80, num_attention_heads: 64,
    num_key_value_heads: 8, use_sliding_window: false, sliding_window: 4096, max_window_layers: 80 }
qwen2_moe:
  { vocab_size: 151936, hidden_size: 2048, intermediate_size: 5632, num_hidden_layers: 24, num_attention_heads: 16,
    num_key_value_heads: 16, use_sliding_window: false, sliding_window: 4096, max_window_layers: 28,
    decoder_sparse_step: 1, moe_intermediate_size: 1408, shared_expert_intermediate_size: 5632,
    num_experts_per_tok: 4, num_experts: 60 }
qwen2_vl_text:
  { vocab_size: 152064, hidden_size: 8192, intermediate_size: 29568, num_hidden_layers: 80, num_attention_heads: 64,
    num_key_value_heads: 8, use_sliding_window: false, sliding_window: 4096, max_window_layers: 80 }
qwen3:
  { vocab_size: 151936, hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 32, head_dim: 128, use_sliding_window: false, sliding_window: 4096, max_window_layers: 28 }
qwen3_5_moe_text:
  { vocab_size: 248320, hidden_size: 2048, num_hidden_layers: 40, num_attention_heads: 16, num_key_value_heads: 2,
    head_dim: 256, linear_conv_kernel_dim: 4, linear_key_head_dim: 128, linear_value_head_dim: 128,
    linear_num_key_heads: 16, linear_num_value_heads: 32, moe_intermediate_size: 512,
    shared_expert_intermediate_size: 512, num_experts_per_tok: 8, num_experts: 256, full_attention_interval: 4,
    features: [gated_attention] }
qwen3_5_text:
  { vocab_size: 248320, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 32, num_attention_heads: 16,
    num_key_value_heads: 4, head_dim: 256, linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
    linear_value_head_dim: 128, linear_num_key_heads: 16, linear_num_value_heads: 32, full_attention_interval: 4,
    features: [gated_attention] }
qwen3_moe:
  { vocab_size: 151936, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 24, num_attention_heads: 32,
    num_key_value_heads: 4, use_sliding_window: false, sliding_window: 4096, decoder_sparse_step: 1,
    moe_intermediate_size: 768, num_experts_per_tok: 8, num_experts: 128 }
qwen3_next:
  { vocab_size: 151936, hidden_size: 2048, intermediate_size: 5632, num_hidden_layers: 48, num_attention_heads: 16,
    num_key_value_heads: 2, head_dim: 256, linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
    linear_value_head_dim: 128, linear_num_key_heads: 16, linear_num_value_heads: 32, decoder_sparse_step: 1,
    moe_intermediate_size: 512, shared_expert_intermediate_size: 512, num_experts_per_tok: 10, num_experts: 512,
    full_attention_interval: 4, features: [gated_attention] }
qwen3_vl_moe_text:
  { vocab_size: 151936, hidden_size: 2048, intermediate_size: 5632, num_hidden_layers: 24, num_attention_heads: 16,
    num_key_value_heads: 16, tie_word_embeddings: true, decoder_sparse_step: 1, moe_intermediate_size: 1408,
    num_experts_per_tok: 4, num_experts: 60 }
qwen3_vl_text:
  { vocab_size: 151936, hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 32, head_dim: 128 }
seed_oss:
  { vocab_size: 155136, hidden_size: 4096, intermediate_size: 27648, num_hidden_layers: 64, num_attention_heads: 80,
    num_key_value_heads: 8, head_dim: 128 }
smollm3:
  { vocab_size: 128256, hidden_size: 2048, intermediate_size: 11008, num_hidden_layers: 36, num_attention_heads: 16,
    num_key_value_heads: 4, use_sliding_window: false, no_rope_layer_interval: 4, tie_word_embeddings: true }
stablelm:
  { vocab_size: 50304, intermediate_size: 6912, hidden_size: 2560, num_hidden_layers: 32, num_attention_heads: 32,
    num_key_value_heads: 32 }
starcoder2:
  { vocab_size: 49152, hidden_size: 3072, intermediate_size: 12288, num_hidden_layers: 30, num_attention_heads: 24,
    num_key_value_heads: 2, tie_word_embeddings: true, features: [ungated] }
kimi_k2: *deepseek_v3

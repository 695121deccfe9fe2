//! The sizes of the blocks from which layers are made.

use ringwright_workloads::model::{Attention, Experts, FeedForward, Recurrence, Span};

use super::config::Config;
use crate::document::Read;

pub const MAX_WIDTH: u64 = 1 << 18;
pub const MAX_HEADS: u64 = 1024;
const MAX_HEAD_WIDTH: u64 = 4096;
const MAX_RANK: u64 = 8192;
const MAX_EXPERTS: u64 = 4096;
/// Of a convolution's kernel, an expansion, or the experts that a token passes.
const MAX_FACTOR: u64 = 64;
const WIDTH: [&str; 4] = ["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"];

pub struct Blocks<'a> {
    pub config: &'a Config<'a>,
    pub hidden: u64,
    pub heads: u64,
}

impl Blocks<'_> {
    pub fn attention(&self, span: Span) -> Read<Attention> {
        match self.config.optional(&["kv_lora_rank"], MAX_RANK)? {
            Some(latent) => self.latent_attention(latent, span),
            None => self.grouped_attention(span),
        }
    }

    fn key_value_heads(&self) -> Read<u64> {
        let config = self.config;
        // Falcon's later models leave `multi_query` on, and ignore it.
        let is_single = config.truth("multi_query")? == Some(true)
            && config.truth("new_decoder_architecture")? != Some(true);
        if is_single {
            return Ok(1);
        }
        let stated = config.optional(&["num_key_value_heads", "num_kv_heads"], self.heads)?;
        Ok(stated.unwrap_or(self.heads))
    }

    fn grouped_attention(&self, span: Span) -> Read<Attention> {
        let Self { config, hidden, heads } = *self;
        let head = config.optional(&["head_dim", "attention_head_dim"], MAX_HEAD_WIDTH)?;
        let head = head.unwrap_or(hidden.div_ceil(heads));
        let cache_heads = self.key_value_heads()?;
        let queries = heads * head;
        let keys = cache_heads * head;
        let gate = if config.has("gated_attention") { queries } else { 0 };
        Ok(Attention {
            parameters: hidden * (2 * queries + 2 * keys + gate),
            queries,
            keys,
            values: queries,
            cache_width: 2 * keys,
            cache_heads,
            span,
        })
    }

    /// DeepSeek's multi-head latent attention, whose heads share one compressed cache.
    fn latent_attention(&self, latent: u64, span: Span) -> Read<Attention> {
        let Self { config, hidden, heads } = *self;
        let plain = config.required(&["qk_nope_head_dim"], MAX_HEAD_WIDTH)?;
        let rotary = config.required(&["qk_rope_head_dim"], MAX_HEAD_WIDTH)?;
        let values = heads * config.required(&["v_head_dim"], MAX_HEAD_WIDTH)?;
        let queries = heads * (plain + rotary);
        let query_rank = config.optional(&["q_lora_rank"], MAX_RANK)?;
        let for_queries = match query_rank {
            Some(rank) => rank * (hidden + 1 + queries),
            None => hidden * queries,
        };
        let for_keys = hidden * (latent + rotary) + latent * (1 + heads * plain + values);
        // Sparse attention has an indexer, with keys of its own, that chooses the tokens.
        let index_keys = config.number(&["index_head_dim"], MAX_HEAD_WIDTH)?.unwrap_or(0);
        let index_heads = config.number(&["index_n_heads"], MAX_HEADS)?.unwrap_or(0);
        let indexer = index_heads * index_keys * query_rank.unwrap_or(hidden)
            + hidden * (index_keys + index_heads);
        Ok(Attention {
            parameters: for_queries + for_keys + values * hidden + indexer,
            queries,
            keys: queries,
            values,
            cache_width: latent + rotary + index_keys,
            cache_heads: 1,
            span,
        })
    }

    /// `None` if the type's kind of recurrence is not known.
    pub fn recurrence(&self) -> Read<Option<Recurrence>> {
        let config = self.config;
        if config.has("mamba") {
            self.mamba().map(Some)
        } else if config.has("mamba2") {
            self.mamba2().map(Some)
        } else if config.get(&["linear_num_value_heads"]).is_some() {
            self.gated_delta_net().map(Some)
        } else {
            Ok(None)
        }
    }

    fn gated_delta_net(&self) -> Read<Recurrence> {
        let config = self.config;
        let key_head = config.required(&["linear_key_head_dim"], MAX_HEAD_WIDTH)?;
        let keys = key_head * config.required(&["linear_num_key_heads"], MAX_HEADS)?;
        let value_heads = config.required(&["linear_num_value_heads"], MAX_HEADS)?;
        let values = value_heads * config.required(&["linear_value_head_dim"], MAX_HEAD_WIDTH)?;
        let kernel = config.required(&["linear_conv_kernel_dim"], MAX_FACTOR)?;
        let convolved = 2 * keys + values;
        let width = convolved + 2 * values + 2 * value_heads;
        Ok(Recurrence {
            parameters: self.hidden * width + convolved * kernel,
            width,
            state: key_head * values + convolved * (kernel - 1),
        })
    }

    fn expanded(&self) -> Read<u64> {
        Ok(self.hidden * self.config.required(&["mamba_expand", "expand"], MAX_FACTOR)?)
    }

    fn state_size(&self) -> Read<u64> {
        self.config.required(&["mamba_d_state", "ssm_state_size", "state_size"], MAX_HEAD_WIDTH)
    }

    fn kernel(&self) -> Read<u64> {
        self.config.required(&["mamba_d_conv", "conv_kernel"], MAX_FACTOR)
    }

    fn mamba(&self) -> Read<Recurrence> {
        let inner = self.expanded()?;
        let state = self.state_size()?;
        let kernel = self.kernel()?;
        let rank = self.config.optional(&["mamba_dt_rank", "time_step_rank"], MAX_RANK)?;
        let rank = rank.unwrap_or(self.hidden.div_ceil(16));
        Ok(Recurrence {
            parameters: inner * (3 * self.hidden + kernel + 2 * rank + 3 * state),
            width: 3 * inner,
            state: inner * (state + kernel - 1),
        })
    }

    fn mamba2(&self) -> Read<Recurrence> {
        let config = self.config;
        let heads =
            config.required(&["mamba_n_heads", "mamba_num_heads", "num_heads"], MAX_HEADS)?;
        let head = config.optional(&["mamba_head_dim"], MAX_HEAD_WIDTH)?;
        let stated = config.optional(&["mamba_d_ssm"], MAX_WIDTH)?;
        let inner = stated.or(head.map(|head| heads * head)).map_or_else(|| self.expanded(), Ok)?;
        let state = self.state_size()?;
        let kernel = self.kernel()?;
        let groups = config.required(&["mamba_n_groups", "n_groups"], MAX_HEADS)?;
        let convolved = inner + 2 * groups * state;
        let width = convolved + 2 * inner + heads;
        Ok(Recurrence {
            parameters: self.hidden * width + convolved * kernel,
            width,
            state: inner * state + convolved * (kernel - 1),
        })
    }

    fn matrices(&self) -> u64 {
        if self.config.has("ungated") { 2 } else { 3 }
    }

    fn width(&self) -> Read<u64> {
        let usual = 4 * self.hidden;
        Ok(self.config.optional(&WIDTH, MAX_WIDTH)?.unwrap_or(usual))
    }

    pub fn dense(&self) -> Read<FeedForward> {
        // Llama 4 and Granite 4 give `intermediate_size` to their experts.
        let apart = ["intermediate_size_mlp", "shared_intermediate_size"];
        let width = self.config.optional(&apart, MAX_WIDTH)?.map_or_else(|| self.width(), Ok)?;
        let matrices = self.matrices();
        Ok(FeedForward {
            matrices,
            dense_parameters: matrices * self.hidden * width,
            active_width: width,
            experts: Experts::default(),
        })
    }

    /// Of the experts that every token passes, together.
    fn shared_width(&self, expert_width: u64) -> Read<u64> {
        let widths = [
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
        ];
        let counts = ["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"];
        let count = self.config.number(&counts, MAX_FACTOR)?.unwrap_or(0);
        Ok(self.config.optional(&widths, MAX_WIDTH)?.unwrap_or(count * expert_width))
    }

    /// `None` if the model has no routed experts.
    pub fn mixture(&self) -> Read<Option<FeedForward>> {
        let Self { config, hidden, .. } = *self;
        let counts = ["num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts"];
        let Some(count) = config.optional(&counts, MAX_EXPERTS)?.filter(|&count| count > 1) else {
            return Ok(None);
        };
        let chosen = ["num_experts_per_tok", "experts_per_token", "moe_k"];
        let chosen = config.required(&chosen, count.min(MAX_FACTOR))?;
        let width = config.optional(&["moe_intermediate_size"], MAX_WIDTH)?;
        let width = width.map_or_else(|| self.width(), Ok)?;
        let shared_width = self.shared_width(width)?;
        // Nemotron's experts may work on tokens that are projected to a smaller width, and back.
        let latent = config.optional(&["moe_latent_size"], hidden)?;
        let input_width = latent.unwrap_or(hidden);
        let matrices = self.matrices();
        Ok(Some(FeedForward {
            matrices,
            dense_parameters: hidden * (matrices * shared_width + count + 2 * latent.unwrap_or(0)),
            active_width: chosen * width + shared_width,
            experts: Experts {
                count,
                chosen,
                input_width,
                parameters_each: matrices * input_width * width,
            },
        }))
    }
}

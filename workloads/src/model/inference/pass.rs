//! The kernels and calls of one pass over a batch.

use ringwright_types::operation::Collective::{
    self, AllGather, AllReduce, AllToAll, ReduceScatter, SendRecv,
};

use super::{Inference, Pool, Weights};
use crate::model::kernels::{Cost, Kernels, Matmul, Scores};
use crate::model::{Attention, AttentionKernel, FeedForward, Layer, Precision};

/// The time of memory-bound kernels, and of reading a paged KV cache, over that of their bytes.
const STREAMING_FACTOR: f64 = 1.3;
const PAGING_FACTOR: f64 = 1.2;
/// The time of experts over that of even matmuls. Tokens are sorted, and all wait for the busiest rank.
const EXPERT_FACTOR: f64 = 2.25;

/// What one KV cache's ranks work on in a pass.
#[derive(Clone, Copy, Default)]
pub struct Batch {
    pub prefill_tokens: u64,
    /// The length of the prompts that they belong to.
    pub prompt: u64,
    pub decoding: u64,
    /// The mean number of tokens that those sequences have.
    pub context: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Link {
    Tensor,
    Pipeline,
    BetweenPools,
}

/// `count` like calls in a pass through all stages.
pub struct Calls {
    pub link: Link,
    pub collective: Collective,
    pub bytes: u64,
    pub count: u64,
}

impl Batch {
    pub fn prefill(prefill_tokens: u64, prompt: u64) -> Self {
        Self { prefill_tokens, prompt, ..Self::default() }
    }

    pub fn decode(decoding: u64, context: f64) -> Self {
        Self { decoding, context, ..Self::default() }
    }

    fn tokens(&self) -> u64 {
        self.prefill_tokens + self.decoding
    }

    /// Those that get a new token.
    pub fn sequences(&self) -> u64 {
        self.decoding + self.prefill_tokens.div_ceil(self.prompt.max(1))
    }
}

impl Inference {
    fn kernels(&self) -> Kernels<'_> {
        Kernels(&self.gpu)
    }

    /// Weights are widened as they are read, if they are integers or the GPU lacks their arithmetic.
    fn precision(&self, weight_bytes: f64) -> Precision {
        let is_floating = !matches!(self.weights, Weights::Quantised(each) if !each.is_floating);
        let own = match weight_bytes {
            ..0.75 => Precision::Nvfp4,
            ..1.5 => Precision::Fp8,
            ..3.0 => Precision::Bf16,
            _ => return Precision::Tf32,
        };
        if is_floating && own.speedup(&self.gpu) > 0.0 { own } else { Precision::Bf16 }
    }

    /// A block's two matmuls in `count` copies, and the kernels around them. `widths` are the block's
    /// inputs, the first one's outputs and the second one's inputs.
    fn matmuls(&self, tokens: f64, widths: [f64; 3], count: f64, weight_bytes: f64) -> Cost {
        let [outer, first, second] = widths;
        let precision = self.precision(weight_bytes);
        let product = |columns, depth| {
            let matmul = Matmul::new(tokens, columns, depth, precision);
            self.kernels().matmul(Matmul { count, weight_bytes, ..matmul })
        };
        // A norm with its residual, and a rotary embedding or an activation function.
        let elements = count * tokens * (4.0 * outer + first + second);
        let bytes = elements * self.data_type.bytes() as f64 * STREAMING_FACTOR;
        let launches = if precision.is_narrow() { 4.0 } else { 2.0 };
        product(first, outer) + product(outer, second) + self.kernels().streaming(bytes, launches)
    }

    fn attention(&self, pool: &Pool, attention: &Attention, batch: Batch) -> Cost {
        let tp = pool.attention_tp();
        let heads = self.model.heads as f64;
        let own_heads = heads / tp as f64;
        let key_width = attention.queries as f64 / heads;
        let value_width = attention.values as f64 / heads;
        let mut cost = Cost::default();
        if batch.prefill_tokens > 0 {
            let scores = Scores {
                tokens: batch.prefill_tokens as f64,
                heads: own_heads,
                key_width,
                value_width,
                attended: attention.span.attended(batch.prompt) as f64,
                sequence: batch.prompt as f64,
                parts: 1.0,
            };
            cost = cost + self.kernels().attention(AttentionKernel::Flash, scores, false);
        }
        if batch.decoding > 0 {
            let cached = (batch.decoding * attention.span.cached(batch.context as u64)) as f64;
            let width = attention.cache_width.div_ceil(tp.min(attention.cache_heads)) as f64;
            // With latent attention, every head works on the whole compressed cache.
            let is_latent = attention.cache_width < attention.keys;
            let multiplied = if is_latent { 2.0 * width } else { key_width + value_width };
            let bytes = cached * width * self.cache_type.bytes() as f64 * PAGING_FACTOR;
            cost = cost
                + self.kernels().decoding_attention(2.0 * cached * own_heads * multiplied, bytes);
        }
        cost
    }

    /// Only the experts that a token goes to are read.
    fn experts(&self, pool: &Pool, block: &FeedForward, batch: Batch) -> Cost {
        let experts = block.experts;
        let senders = if pool.attention_dp { pool.tp } else { 1 };
        let tokens = (batch.tokens() * senders) as f64;
        let chance = experts.chosen as f64 / experts.count as f64;
        let own = experts.count as f64 / pool.ep as f64;
        let active = (own * (1.0 - (1.0 - chance).powf(tokens))).max(1.0);
        let width = block.expert_width() as f64 * pool.ep as f64 / pool.tp as f64;
        let widths = [experts.input_width as f64, (block.matrices - 1) as f64 * width, width];
        let each = tokens * chance * own / active;
        let routing = self.kernels().streaming(0.0, 4.0);
        self.matmuls(each, widths, active, self.weight_bytes_each()[1]) * EXPERT_FACTOR + routing
    }

    fn layer(&self, pool: &Pool, layer: &Layer, batch: Batch) -> Cost {
        let hidden = self.model.hidden as f64;
        let tp = pool.attention_tp() as f64;
        // `share` of the block's parameters are in its second matmul.
        let block = |parameters: u64, share: f64| {
            let width = parameters as f64 / hidden / tp;
            let widths = [hidden, width * (1.0 - share), width * share];
            self.matmuls(batch.tokens() as f64, widths, 1.0, self.weight_bytes_each()[0])
        };
        let attention = layer.attention.map(|own| {
            let share = own.values as f64 * hidden / own.parameters as f64;
            block(own.parameters, share) + self.attention(pool, &own, batch)
        });
        let recurrence = layer.recurrence.map(|own| {
            let elements = 2 * batch.sequences() * own.state + 6 * batch.tokens() * own.width;
            let bytes = (elements * self.data_type.bytes()) as f64 / tp;
            block(own.parameters, 0.25) + self.kernels().streaming(bytes, 4.0)
        });
        let dense =
            layer.feed_forward.map(|own| block(own.dense_parameters, 1.0 / own.matrices as f64));
        let routed = layer.feed_forward.filter(|own| own.experts.count > 0);
        let experts = routed.map(|own| self.experts(pool, &own, batch));
        [attention, recurrence, dense, experts].into_iter().flatten().sum()
    }

    /// Of a pass through all stages, without its calls.
    pub(super) fn compute_seconds(&self, pool: &Pool, batch: Batch) -> f64 {
        let model = &self.model;
        let kinds = model.kinds_of_layers().into_iter();
        let layers = kinds.map(|(layer, count)| self.layer(pool, layer, batch) * count as f64);
        let sequences = batch.sequences() as f64;
        let vocabulary = model.vocabulary as f64;
        let columns = vocabulary / pool.attention_tp() as f64;
        let output = Matmul::new(sequences, columns, model.hidden as f64, Precision::Bf16);
        let sampling = self.kernels().streaming(sequences * vocabulary * 16.0, 6.0);
        let cost = layers.sum::<Cost>() + self.kernels().matmul(output) + sampling;
        self.efficiency.map_or(cost.seconds, |share| {
            let reading = (self.weight_bytes(pool) * pool.pp) as f64 / self.gpu.memory_rate;
            reading.max(cost.flops / (self.gpu.flops * share))
        })
    }

    pub(super) fn calls(&self, pool: &Pool, batch: Batch) -> Vec<Calls> {
        let model = &self.model;
        let tokens = batch.tokens() * self.data_type.bytes();
        let activations = tokens * model.hidden;
        let within =
            |collective, bytes, count| Calls { link: Link::Tensor, collective, bytes, count };
        let experts = model.layers.iter().map(Layer::experts).filter(|each| each.count > 0);
        let routed_layers = experts.clone().count() as u64;
        let mut calls = match experts.max_by_key(|each| each.chosen) {
            _ if pool.tp == 1 => Vec::new(),
            _ if !pool.attention_dp => {
                let blocks: u64 = model.layers.iter().map(Layer::blocks).sum();
                let logits = batch.sequences() * model.vocabulary * self.data_type.bytes();
                vec![within(AllReduce, activations, blocks + 1), within(AllGather, logits, 1)]
            }
            None => Vec::new(),
            // Sending each token to its experts alone pays once they are on a minority of the ranks.
            Some(each) if pool.ep == pool.tp && pool.ep > each.chosen => {
                vec![within(AllToAll, tokens * each.chosen * each.input_width, 2 * routed_layers)]
            }
            Some(each) => [AllGather, ReduceScatter]
                .map(|collective| {
                    within(collective, tokens * pool.tp * each.input_width, routed_layers)
                })
                .into(),
        };
        if pool.pp > 1 {
            let count = pool.pp - 1;
            calls.push(Calls {
                link: Link::Pipeline,
                collective: SendRecv,
                bytes: activations,
                count,
            });
        }
        calls
    }
}

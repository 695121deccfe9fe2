//! A model that is served: its layout, its memory, and a sample of its passes.

mod batching;
mod call_times;
mod pass;

use std::fmt;
use std::sync::Arc;

pub use batching::Service;
pub use call_times::CallTimes;
use ringwright_sim::catalogue::Gpu;
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType};
use serde::Serialize;

use self::pass::{Batch, Link};
use super::script::{compute, repeat};
use super::{Layer, Links, Model, Quantisation, Script, check_divisions, words};
use crate::{Group, Step};

words! {
    Server, "serving framework" {
        Vllm = "vllm",
        Trtllm = "trtllm",
        Sglang = "sglang",
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Weights {
    Plain(DataType),
    Quantised(Quantisation),
}

/// Some of the cluster's ranks, as replicas of `tp` × `pp`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Pool {
    #[serde(skip)]
    pub first_rank: Rank,
    pub ranks: u64,
    pub tp: u64,
    pub pp: u64,
    /// Into how many sets the tensor-parallel ranks divide the experts.
    pub ep: u64,
    /// Whether those ranks each serve their own sequences, and share only the experts.
    pub attention_dp: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// These two are for the whole cluster.
    pub requests: Option<u64>,
    pub concurrency: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct Inference {
    pub model: Model,
    pub server: Server,
    /// It prefills too, unless there is a pool for that.
    pub decode: Pool,
    pub prefill: Option<Pool>,
    pub load: Load,
    /// In one pass.
    pub max_tokens: u64,
    /// Sequences in the largest graph.
    pub max_batch: u64,
    pub data_type: DataType,
    pub weights: Weights,
    pub cache_type: DataType,
    /// The share of the GPU's memory that the server may fill.
    pub utilisation: f64,
    /// The share of the peak at which all arithmetic runs, in place of the kernels' times.
    pub efficiency: Option<f64>,
    /// Whether small all-reduces within a node use the server's own kernel, and not the library.
    pub custom_all_reduce: bool,
    pub gpu: Gpu,
    pub links: Links,
}

impl Server {
    pub fn usual_utilisation(self) -> f64 {
        // TensorRT-LLM's own share is of the memory that the weights leave.
        if self == Self::Trtllm { 0.95 } else { 0.9 }
    }

    /// The host's time for a pass, and for each sequence in it, that the GPU's work does not hide.
    fn host_seconds(self) -> (f64, f64) {
        match self {
            Self::Trtllm => (1e-3, 8e-6),
            Self::Vllm | Self::Sglang => (1e-3, 60e-6),
        }
    }
}

impl Pool {
    fn check(&self, model: &Model) -> Result<(), String> {
        let Self { ranks, tp, pp, ep, .. } = *self;
        let divisions = [
            (if pp == 1 { "tp" } else { "tp × pp" }, tp * pp, "the ranks", ranks),
            ("tp", self.attention_tp(), "the model's attention heads", model.heads),
            ("ep", ep, "the model's experts", model.experts()),
            ("ep", ep, "tp", tp),
        ];
        check_divisions(&divisions)?;
        if pp > model.depth() {
            return Err(format!("pp is {pp}, and the model has {} layers", model.depth()));
        }
        Ok(())
    }

    /// Among how many ranks all but the experts is divided.
    fn attention_tp(&self) -> u64 {
        if self.attention_dp { 1 } else { self.tp }
    }

    /// How many KV caches it has, each with sequences of its own.
    fn caches(&self) -> u64 {
        self.ranks / (self.attention_tp() * self.pp)
    }

    /// The share of the layers that its fullest stage has.
    fn stage_share(&self, model: &Model) -> f64 {
        model.depth().div_ceil(self.pp) as f64 / model.depth() as f64
    }

    fn members(&self) -> std::ops::Range<Rank> {
        self.first_rank..self.first_rank + self.ranks as Rank
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tp, pp, ep, attention_dp, .. } = *self;
        write!(f, "tp {tp}, pp {pp}, ep {ep}{}", if attention_dp { ", attention_dp" } else { "" })
    }
}

impl Inference {
    pub fn check(&self) -> Result<(), String> {
        let prefill = self.prefill.map_or(Ok(()), |pool| pool.check(&self.model));
        prefill.map_err(|cause| format!("in `prefill`, {cause}"))?;
        self.decode.check(&self.model)
    }

    /// For each dense and each routed weight of the layers.
    fn weight_bytes_each(&self) -> [f64; 2] {
        match self.weights {
            Weights::Plain(data_type) => [data_type.bytes() as f64; 2],
            Weights::Quantised(Quantisation { bits, only_experts: true, .. }) => {
                [self.data_type.bytes() as f64, bits / 8.0]
            }
            Weights::Quantised(Quantisation { bits, .. }) => [bits / 8.0; 2],
        }
    }

    /// On one rank of the pool's fullest stage, as are the next three.
    pub fn weight_bytes(&self, pool: &Pool) -> u64 {
        let model = &self.model;
        let [dense_bytes, routed_bytes] = self.weight_bytes_each();
        let dense: u64 = model.layers.iter().map(Layer::dense_parameters).sum();
        let layers = dense as f64 * dense_bytes / pool.attention_tp() as f64
            + model.routed_parameters() as f64 * routed_bytes / pool.tp as f64;
        let outer = if pool.pp == 1 { model.outer_parameters() } else { model.embedding() };
        let outer = outer.div_ceil(pool.attention_tp()) * self.data_type.bytes();
        (layers * pool.stage_share(model)) as u64 + outer
    }

    /// Of a sequence with this many tokens. Heads are copied where there are fewer than ranks.
    fn cache_bytes(&self, pool: &Pool, tokens: u64) -> u64 {
        let blocks = self.model.layers.iter().filter_map(|layer| layer.attention);
        let elements = blocks.map(|block| {
            let width = block.cache_width.div_ceil(pool.attention_tp().min(block.cache_heads));
            width * block.span.cached(tokens)
        });
        let bytes = elements.sum::<u64>() * self.cache_type.bytes();
        (bytes as f64 * pool.stage_share(&self.model)).round() as u64
    }

    pub fn cache_bytes_per_token(&self) -> u64 {
        self.cache_bytes(&self.decode, 1)
    }

    /// What the recurrent layers keep for the largest batch.
    pub fn state_bytes(&self) -> u64 {
        let pool = &self.decode;
        let blocks = self.model.layers.iter().filter_map(|layer| layer.recurrence);
        let elements: u64 = blocks.map(|block| block.state.div_ceil(pool.attention_tp())).sum();
        elements.saturating_mul(self.max_batch * self.data_type.bytes())
    }

    fn activation_bytes(&self, pool: &Pool) -> u64 {
        let model = &self.model;
        let widest = model.widest_feed_forward();
        let within = widest.matrices * widest.active_width.div_ceil(pool.attention_tp());
        let per_token = (4 * model.hidden + within) * self.data_type.bytes();
        self.max_tokens * per_token + self.max_batch * model.vocabulary * 2 * DataType::F32.bytes()
    }

    /// What the larger of a sending and a receiving rank moves of one request's KV cache.
    fn transfer_bytes(&self, prefill: &Pool) -> u64 {
        let bytes = |pool| self.cache_bytes(pool, self.load.input_tokens);
        bytes(prefill).max(bytes(&self.decode))
    }

    /// One stage's part of a pass. `groups` are those of `Link::Tensor` and `Link::Pipeline`.
    fn pass_steps(
        &self,
        script: &mut Script,
        pool: &Pool,
        groups: &[Option<Arc<Group>>; 2],
        batch: Batch,
    ) -> Vec<Step> {
        let mut steps = vec![compute(self.compute_seconds(pool, batch) / pool.pp as f64)];
        for call in self.calls(pool, batch) {
            let group = &groups[usize::from(call.link == Link::Pipeline)];
            let payload = (call.bytes.div_ceil(self.data_type.bytes()), self.data_type);
            let step = script.collective(group, 0, call.collective, payload);
            steps.extend(repeat(call.count.div_ceil(pool.pp), step.into_iter().collect()));
        }
        steps
    }

    /// A prefill, and a captured decoding pass for each power of two up to the largest batch.
    fn pool_steps(&self, script: &mut Script, pool: &Pool, prefix: &str) -> Vec<Step> {
        let is_whole = self.prefill.is_none();
        let on_pool = |steps: Vec<Step>| {
            if is_whole {
                steps
            } else {
                vec![Step::Only { ranks: pool.members().collect(), steps }]
            }
        };
        let groups = [("tp", pool.tp, 1), ("pp", pool.pp, pool.tp)].map(|(name, size, stride)| {
            script.group_within(&format!("{prefix}{name}"), pool.members(), size, stride)
        });
        let parts =
            [("weights", self.weight_bytes(pool)), ("activations", self.activation_bytes(pool))];
        let mut set_up = script.allocations(&parts);
        let prefill = Batch::prefill(self.max_tokens, self.max_tokens);
        let mut steps = self.pass_steps(script, pool, &groups, prefill);
        let doubling = std::iter::successors(Some(1), |batch| Some(2 * batch))
            .take_while(|&batch| batch < self.max_batch);
        for size in doubling.chain([self.max_batch]) {
            let name = Arc::<str>::from(format!("decode {size} of {}", script.earlier_models));
            let batch = Batch::decode(size, self.load.input_tokens as f64);
            let pass = self.pass_steps(script, pool, &groups, batch);
            set_up.push(Step::Capture { name: name.clone(), stream: 0, steps: pass });
            steps.push(Step::Replay { name, stream: 0 });
        }
        script.set_up.extend(on_pool(set_up));
        on_pool(steps)
    }

    pub fn expand(&self, script: &mut Script) -> Vec<Step> {
        let Some(prefill) = &self.prefill else { return self.pool_steps(script, &self.decode, "") };
        let pairs = prefill.members().zip(self.decode.members());
        let group =
            script.listed_group("kv transfer", pairs.map(|(from, to)| vec![from, to]).collect());
        let payload = (self.transfer_bytes(prefill), DataType::U8);
        // It comes first, so that neither pool's passes delay it.
        let transfer = script.collective(&Some(group), 0, Collective::SendRecv, payload);
        let pools = [(prefill, "prefill "), (&self.decode, "")];
        let passes = pools.map(|(pool, prefix)| self.pool_steps(script, pool, prefix));
        transfer.into_iter().chain(passes.concat()).collect()
    }
}

//! A model with a parallel layout. Ranks are numbered as in Megatron: tensor, context, data, pipeline.

use std::fmt;
use std::ops::Range;

use ringwright_sim::catalogue::Gpu;
use ringwright_types::impl_names;
use ringwright_types::operation::DataType;
use ringwright_types::units::MAX_BYTES;
use serde::Serialize;

use super::Model;

/// What the backward pass works out again, so that it need not be kept.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
pub enum Recompute {
    #[strum(to_string = "none")]
    None,
    /// The outputs of norms and activation functions, which cost next to nothing.
    #[strum(to_string = "selective")]
    Selective,
    #[strum(to_string = "full")]
    Full,
}

impl_names!(Recompute, "kind of recomputation");

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Layout {
    pub tp: u64,
    pub pp: u64,
    pub dp: u64,
    pub cp: u64,
    pub ep: u64,
    /// What data-parallel ranks divide: 0 nothing, 1 the optimiser, 2 gradients too, 3 weights too.
    pub zero: u64,
    pub micro_batch: u64,
}

#[derive(Clone, Debug)]
pub struct Training {
    pub model: Model,
    pub layout: Layout,
    pub sequence: u64,
    pub global_batch: u64,
    pub data_type: DataType,
    pub gradient_type: DataType,
    pub sequence_parallel: bool,
    /// `None` takes the least that fits.
    pub recompute: Option<Recompute>,
    pub efficiency: f64,
    pub gpu: Gpu,
    /// The passes of the loops around it.
    pub steps: u64,
}

impl Layout {
    /// A pipeline accumulates whole gradients over its micro-batches and reduces them once, so level 2
    /// then works as level 1.
    pub fn effective_zero(&self) -> u64 {
        if self.zero == 2 && self.pp > 1 { 1 } else { self.zero }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tp, pp, dp, cp, ep, zero, micro_batch } = self;
        write!(
            f,
            "tp {tp}, pp {pp}, dp {dp}, cp {cp}, ep {ep}, zero {zero}, micro_batch {micro_batch}"
        )
    }
}

impl Training {
    pub fn check(&self, ranks: u32) -> Result<(), String> {
        let Layout { tp, pp, dp, cp, ep, micro_batch, .. } = self.layout;
        let model = &self.model;
        let experts = model.experts();
        let used = [tp, pp, dp, cp].into_iter().fold(1, u64::saturating_mul);
        if used != u64::from(ranks) {
            return Err(format!(
                "tp {tp} × pp {pp} × dp {dp} × cp {cp} is {used} ranks, and the cluster has {ranks}"
            ));
        }
        let divisions = [
            ("tp", tp, "the model's attention heads", model.heads),
            ("cp", cp, "seq_len", self.sequence),
            ("ep", ep, "the model's experts", experts),
            ("ep", ep, "dp × cp", dp * cp),
            ("dp × micro_batch", dp * micro_batch, "global_batch", self.global_batch),
        ];
        if let Some((name, divisor, what, whole)) =
            divisions.into_iter().find(|each| !each.3.is_multiple_of(each.1))
        {
            return Err(format!("{name} is {divisor}, which does not divide {what}, {whole}"));
        }
        if pp > model.depth() {
            return Err(format!("pp is {pp}, and the model has {} layers", model.depth()));
        }
        let widest = model
            .vocabulary
            .max(model.depth() * 64 * model.hidden.max(model.widest_feed_forward().active_width));
        let is_too_large = (micro_batch * self.sequence).saturating_mul(widest) > MAX_BYTES * 64;
        if is_too_large {
            return Err("the activations of a micro-batch are more than any device holds".into());
        }
        Ok(())
    }

    pub fn micro_batches(&self) -> u64 {
        self.global_batch / (self.layout.dp * self.layout.micro_batch)
    }

    /// Of a micro-batch, on one rank.
    pub fn tokens(&self) -> u64 {
        self.layout.micro_batch * self.sequence / self.layout.cp
    }

    /// Among how many ranks the activations between a layer's blocks are divided.
    pub fn sequence_shards(&self) -> u64 {
        if self.sequence_parallel { self.layout.tp } else { 1 }
    }

    /// Stages that also have an embedding get the fewest.
    pub fn layers_of(&self, stage: u64) -> Range<u64> {
        let each = self.model.depth() / self.layout.pp;
        let spare = self.model.depth() % self.layout.pp;
        let start = |stage: u64| stage * each + stage.saturating_sub(1).min(spare);
        start(stage)..start(stage + 1)
    }

    /// A stage's parameters outside its layers, on one rank.
    pub fn outer_parameters(&self, stage: u64) -> u64 {
        let is_first = stage == 0;
        let is_last = stage + 1 == self.layout.pp;
        let tables =
            u64::from(is_first) + u64::from(is_last && !(is_first && self.model.ties_embeddings));
        let rows = u64::from(is_first) * self.model.positions + u64::from(is_last);
        (tables * self.model.embedding() + rows * self.model.hidden).div_ceil(self.layout.tp)
    }

    /// A layer's dense and routed parameters on one rank, before data-parallel ranks divide them.
    pub fn parameters(&self, layer: &super::Layer) -> [u64; 2] {
        [
            layer.dense_parameters().div_ceil(self.layout.tp),
            layer.routed_parameters().div_ceil(self.layout.tp * self.layout.ep),
        ]
    }

    pub fn seconds(&self, flops_per_token: f64) -> f64 {
        flops_per_token * self.tokens() as f64
            / self.layout.tp as f64
            / (self.gpu.flops * self.efficiency)
    }
}

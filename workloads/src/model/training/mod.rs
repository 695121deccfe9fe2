//! A model with a parallel layout, and one step of training it.

mod blocks;
mod framework;
mod layout;
mod memory;
mod order;
mod pipeline;
pub mod replay;
mod stage;
mod work;

use std::ops::Range;

pub use framework::Framework;
pub use layout::{ContextMethod, Dispatch, Layout, Schedule};
pub use memory::{Needs, Recompute, Savings};
use ringwright_sim::catalogue::Gpu;
use ringwright_types::operation::DataType;
use ringwright_types::units::MAX_BYTES;

use super::{AttentionKernel, Layer, Links, Model, Precision, check_divisions};

/// The most passes of all stages together, in a schedule that lists them one by one.
const MOST_PASSES: u64 = 1 << 22;
const MOST_STAGES: u64 = 4096;

#[derive(Clone, Debug)]
pub struct Training {
    pub model: Model,
    pub layout: Layout,
    /// The layers of each stage, if they are not divided evenly.
    pub stage_layers: Option<Vec<u64>>,
    pub framework: Framework,
    pub sequence: u64,
    pub global_batch: u64,
    pub data_type: DataType,
    pub gradient_type: DataType,
    pub precision: Precision,
    pub attention: AttentionKernel,
    pub sequence_parallel: bool,
    pub tp_overlap: bool,
    /// The tokens that the busiest expert-parallel rank is sent, over the mean.
    pub expert_imbalance: f64,
    /// `None` takes the least that fits, here and in `fused_loss`.
    pub recompute: Option<Recompute>,
    pub fused_loss: Option<bool>,
    /// The share of the peak at which all compute runs, in place of the kernels' times.
    pub efficiency: Option<f64>,
    /// The host's time for each kernel.
    pub launch_seconds: f64,
    pub gpu: Gpu,
    pub links: Links,
    /// The most memory that the framework can have on a rank.
    pub budget: u64,
    /// Of the whole run.
    pub total_tokens: Option<f64>,
    pub gpu_hour_price: Option<f64>,
    /// The passes of the loops around it.
    pub steps: u64,
}

impl Training {
    pub fn check(&self, ranks: u32) -> Result<(), String> {
        let Layout { tp, pp, dp, cp, ep, etp, micro_batch, .. } = self.layout;
        let model = &self.model;
        let used = [tp, pp, dp, cp].into_iter().fold(1, u64::saturating_mul);
        if used != u64::from(ranks) {
            return Err(format!(
                "tp {tp} × pp {pp} × dp {dp} × cp {cp} is {used} ranks, and the cluster has {ranks}"
            ));
        }
        let splits_heads = self.layout.cp_method == ContextMethod::AllToAll;
        let divisions = [
            ("tp", tp, "the model's attention heads", model.heads),
            ("cp", cp, "seq_len", self.sequence),
            ("ep", ep, "the model's experts", model.experts()),
            ("ep × etp", ep * etp, "tp × dp × cp", self.layout.width()),
            ("shard", self.layout.shard.unwrap_or(1), "dp × cp", dp * cp),
            ("dp × micro_batch", dp * micro_batch, "global_batch", self.global_batch),
            ("tp × cp", if splits_heads { tp * cp } else { 1 }, "the attention heads", model.heads),
        ];
        check_divisions(&divisions)?;
        self.check_pipeline()?;
        if self.precision.speedup(&self.gpu) == 0.0 {
            return Err(format!(
                "the GPU `{}` has no {} arithmetic",
                self.gpu.name, self.precision
            ));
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

    fn check_pipeline(&self) -> Result<(), String> {
        let Layout { pp, vp, schedule, .. } = self.layout;
        let depth = self.model.depth();
        let stages = self.layout.stages();
        let micro_batches = self.micro_batches();
        let is_plain = self.layout.has_plain_schedule();
        let is_dual = schedule == Schedule::DualPipe;
        let listed = self.stage_layers.as_deref();
        let cause = if pp > depth {
            format!("pp is {pp}, and the model has {depth} layers")
        } else if pp == 1 && !is_plain {
            "`vp` and `schedule` are for a pipeline, and pp is 1".into()
        } else if stages > (depth + 2).min(MOST_STAGES) {
            // The embedding and the loss may each be a stage without layers.
            format!("pp {pp} × vp {vp} is {stages} stages, and the model has {depth} layers")
        } else if is_dual && (vp > 1 || !pp.is_multiple_of(2)) {
            format!("dualpipe needs an even pp and vp 1, and they are {pp} and {vp}")
        } else if is_dual && (micro_batches < 2 * pp || !micro_batches.is_multiple_of(2)) {
            format!(
                "dualpipe needs an even number of micro-batches from 2 × pp on, and there are {micro_batches}"
            )
        } else if !is_plain && stages * micro_batches > MOST_PASSES {
            format!("{micro_batches} micro-batches are too many for this schedule")
        } else if let Some(listed) = listed.filter(|listed| listed.len() as u64 != stages) {
            format!("stage_layers lists {} stages, and pp × vp is {stages}", listed.len())
        } else if let Some(sum) =
            listed.map(|listed| listed.iter().sum::<u64>()).filter(|&sum| sum != depth)
        {
            format!("stage_layers adds up to {sum}, and the model has {depth} layers")
        } else {
            return Ok(());
        };
        Err(cause)
    }

    /// For `vp: auto`: the most stages for each rank that fit with the least recomputation.
    pub fn with_chosen_vp(self, ranks: u32) -> Self {
        /// Further stages shorten the bubble by little, and send more.
        const MOST: u64 = 8;
        let with = |vp| Self { layout: Layout { vp, ..self.layout }, ..self.clone() };
        let is_even = |job: &Self| {
            let stages = job.layout.stages();
            let spare = (stages - self.model.depth() % stages) % stages;
            job.layout.vp == 1 || spare <= 2 || self.model.depth() >= 4 * stages
        };
        let jobs = (1..=MOST).rev().map(with);
        let valid = jobs.filter(|job| job.check(ranks).is_ok() && is_even(job));
        valid.min_by_key(Self::savings_needed).unwrap_or(self)
    }

    pub fn micro_batches(&self) -> u64 {
        self.global_batch / (self.layout.dp * self.layout.micro_batch)
    }

    /// Of a micro-batch, on one rank.
    fn tokens(&self) -> u64 {
        self.layout.micro_batch * self.sequence / self.layout.cp
    }

    /// Among how many ranks the activations between a layer's blocks are divided.
    fn sequence_shards(&self) -> u64 {
        if self.sequence_parallel { self.layout.tp } else { 1 }
    }

    /// Stages that also have an embedding get the fewest.
    fn layers_of(&self, stage: u64) -> Range<u64> {
        let each = self.model.depth() / self.layout.stages();
        let spare = self.model.depth() % self.layout.stages();
        let start = |stage: u64| match &self.stage_layers {
            Some(listed) => listed[..stage as usize].iter().sum(),
            None => stage * each + stage.saturating_sub(1).min(spare),
        };
        start(stage)..start(stage + 1)
    }

    fn has_loss(&self, stage: u64) -> bool {
        stage + 1 == self.layout.stages()
    }

    /// A stage's parameters outside its layers, on one rank.
    fn outer_parameters(&self, stage: u64) -> u64 {
        let is_first = stage == 0;
        let is_last = self.has_loss(stage);
        let tables =
            u64::from(is_first) + u64::from(is_last && !(is_first && self.model.ties_embeddings));
        let rows = u64::from(is_first) * self.model.positions + u64::from(is_last);
        (tables * self.model.embedding() + rows * self.model.hidden).div_ceil(self.layout.tp)
    }

    /// A layer's dense and routed parameters on one rank, before data-parallel ranks divide them.
    fn parameters(&self, layer: &Layer) -> [u64; 2] {
        [
            layer.dense_parameters().div_ceil(self.layout.tp),
            layer.routed_parameters().div_ceil(self.layout.etp * self.layout.ep),
        ]
    }

    /// The same for a whole stage.
    fn stage_parameters(&self, stage: u64) -> [u64; 2] {
        let mut all = [self.outer_parameters(stage), 0];
        for (layer, count) in self.model.runs(self.layers_of(stage)) {
            for (all, each) in all.iter_mut().zip(self.parameters(&layer)) {
                *all += count * each;
            }
        }
        all
    }

    /// One data-parallel rank's share of dense and routed parameters.
    fn shard_of(&self, [dense, routed]: [u64; 2]) -> u64 {
        let peers = |role| self.layout.division(role, self.links.domain).size;
        dense.div_ceil(peers(layout::Role::Data)) + routed.div_ceil(peers(layout::Role::ExpertData))
    }

    /// The parameters at a place of the pipeline, and the share of them that a rank there updates.
    fn place_parameters(&self, place: u64) -> (u64, u64) {
        let stages = self.layout.stages_of(place).into_iter();
        let parameters = Vec::from_iter(stages.map(|stage| self.stage_parameters(stage)));
        let whole = parameters.iter().flatten().sum::<u64>();
        let shard = parameters.into_iter().map(|each| self.shard_of(each)).sum::<u64>();
        // The two copies of a stage divide its optimiser too.
        let copies = if self.layout.schedule == Schedule::DualPipe { 2 } else { 1 };
        (whole, if self.layout.zero == 0 { whole } else { shard.div_ceil(copies) })
    }

    /// Whether a layer's weights are gathered for each of its passes. A pipeline keeps them for the step.
    fn gathers_each_pass(&self) -> bool {
        self.layout.zero == 3 && self.layout.pp == 1
    }
}

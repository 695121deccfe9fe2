//! What a rank of a training job holds at its peak, and what it must recompute to fit.

use std::fmt;

use ringwright_types::operation::DataType;
use ringwright_types::units::{GIB, MIB};

use super::{ContextMethod, Training};
use crate::model::{AttentionKernel, Layer};

const F32: u64 = 4;
/// The allocator's cache leaves this much of the budget to the library, until that proves too little.
const LIBRARY_ROOM: u64 = 3 * GIB;
/// cuBLAS has one for the forward and one for the backward pass.
const WORKSPACES: u64 = 64 * MIB;
/// What an allocator loses even under pressure, and what it keeps when it reuses the same sizes.
const LEAST_CACHE: f64 = 0.01;
const USUAL_CACHE: f64 = 0.04;

/// What the backward pass works out again, so that it need not be kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recompute {
    None,
    /// The outputs of norms and activation functions, which cost next to nothing.
    Selective,
    /// The scores and their softmax.
    Attention,
    /// All but attention and every other matmul.
    ByOperation,
    /// This many layers of each stage in full.
    Layers(u64),
    Full,
}

/// What a job does to need less memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Savings {
    pub recompute: Recompute,
    pub fused_loss: bool,
}

/// The memory of the ranks at one place of the pipeline.
#[derive(Clone, Debug)]
pub struct Needs {
    pub place: u64,
    /// The tensors at the peak.
    pub parts: [(&'static str, u64); 7],
    /// The blocks that the allocator keeps beside them, if there is room.
    pub cache: u64,
}

impl Recompute {
    pub const NAMED: [(&str, Self); 5] = [
        ("none", Self::None),
        ("selective", Self::Selective),
        ("attention", Self::Attention),
        ("by-operation", Self::ByOperation),
        ("full", Self::Full),
    ];
}

impl fmt::Display for Recompute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, Self::NAMED.iter().find(|each| each.1 == *self)) {
            (Self::Layers(count), _) => count.fmt(f),
            (_, named) => f.pad(named.map_or("", |each| each.0)),
        }
    }
}

impl Needs {
    pub fn allocated(&self) -> u64 {
        self.parts.iter().map(|part| part.1).fold(0, u64::saturating_add)
    }

    /// With what the allocator loses between its blocks.
    pub fn least_bytes(&self) -> u64 {
        (self.allocated() as f64 * (1.0 + LEAST_CACHE)) as u64
    }
}

impl Training {
    /// Each run of a stage's like layers, with their own recomputation and their number.
    pub(super) fn runs(&self, stage: u64, recompute: Recompute) -> Vec<(Layer, Recompute, u64)> {
        let layers = self.layers_of(stage);
        let (split, rest) = match recompute {
            Recompute::Layers(count) => ((layers.start + count).min(layers.end), Recompute::None),
            _ => (layers.start, recompute),
        };
        let runs = |layers, recompute| {
            let runs = self.model.runs(layers).into_iter();
            runs.map(move |(layer, count)| (layer, recompute, count))
        };
        runs(layers.start..split, Recompute::Full).chain(runs(split..layers.end, rest)).collect()
    }

    /// The bytes that a layer keeps of a micro-batch until the backward pass.
    fn kept(&self, layer: &Layer, recompute: Recompute) -> f64 {
        let fuses = self.framework.traits().fuses;
        let tokens = self.tokens() as f64;
        let tp = self.layout.tp as f64;
        let wide = self.data_type.bytes() as f64;
        // A matmul keeps its input in its own precision.
        let narrow = wide.min(self.precision.bytes());
        let hidden = self.model.hidden as f64;
        let residual = tokens * hidden / self.sequence_shards() as f64;
        let block = layer.feed_forward.unwrap_or_default();
        let routed = self.routed_tokens(&block);
        let gathered =
            if self.sequence_parallel { routed } else { routed / self.layout.etp as f64 };
        let inner =
            tokens * block.dense_width() as f64 / tp + gathered * block.expert_width() as f64;
        let divided = |width: u64| tokens * width as f64 / tp;
        let attention = layer.attention;
        let outputs = divided(attention.map_or(0, |own| own.values));
        let inputs = divided(attention.map_or(0, |own| own.queries + own.keys_and_values()));
        let recurrent = divided(layer.recurrence.map_or(0, |own| own.width));
        let keeps_cheap = match recompute {
            Recompute::Full => return residual * wide,
            Recompute::ByOperation => {
                let keys = divided(attention.map_or(0, |own| own.keys));
                let residuals = if block.matrices > 2 { 2.0 } else { 1.0 };
                return (residuals * residual + inputs - keys + outputs + recurrent + inner) * wide;
            }
            Recompute::Selective => 0.0,
            _ => 1.0,
        };
        // Unfused layers keep the gathered input of a block, and the gate's activation.
        let normed = if fuses { residual } else { tokens * hidden };
        let gate = if !fuses && block.matrices > 2 { inner * wide } else { 0.0 };
        let blocks = layer.blocks() as f64;
        let cheap = (blocks * normed + inner) * narrow + gate;
        let exchanges_heads =
            self.layout.cp > 1 && self.layout.cp_method == ContextMethod::AllToAll;
        let copied_outputs = if narrow < wide || exchanges_heads { outputs * narrow } else { 0.0 };
        let has_scores =
            self.attention == AttentionKernel::Unfused && recompute != Recompute::Attention;
        let rows = divided(attention.map_or(0, |_| self.model.heads));
        // The softmax, the dropout's mask and its result; or else one f32 for each row.
        let scores =
            rows * if has_scores { self.sequence as f64 * (2.0 * wide + 1.0) } else { 4.0 };
        let before_activation = block.matrices.saturating_sub(1) as f64 * inner;
        let etp = if self.sequence_parallel { self.layout.etp as f64 } else { 1.0 };
        let dispatched = routed * etp * block.experts.input_width as f64 * narrow;
        let always = blocks * residual + inputs + outputs + recurrent + before_activation;
        always * wide + keeps_cheap * cheap + copied_outputs + scores + dispatched
    }

    /// What a rank holds of the micro-batches in flight, and what one layer's backward pass adds.
    fn activations(&self, place: u64, recompute: Recompute) -> (u64, u64) {
        let stages = self.layout.stages_of(place);
        let runs = Vec::from_iter(stages.iter().flat_map(|&stage| self.runs(stage, recompute)));
        let kept = runs.iter().map(|(layer, own, count)| *count as f64 * self.kept(layer, *own));
        let of_a_stage = kept.sum::<f64>() / stages.len() as f64;
        let working = runs.iter().map(|(layer, own, _)| {
            let whole = self.kept(layer, Recompute::None);
            // The gradients of its widest tensors are about a third of all.
            whole - self.kept(layer, *own) + whole / 3.0
        });
        let in_flight = self.passes_in_flight(place) as f64;
        ((in_flight * of_a_stage) as u64, working.fold(0.0, f64::max) as u64)
    }

    pub fn needs_at(&self, place: u64, savings: Savings) -> Needs {
        let traits = self.framework.traits();
        let zero = self.layout.zero;
        let stages = self.layout.stages_of(place);
        let (whole, updated) = self.place_parameters(place);
        let bytes = self.data_type.bytes();
        let gradient = self.gradient_type.bytes();
        let largest =
            |of: &dyn Fn(u64) -> u64| stages.iter().map(|&each| of(each)).max().unwrap_or(0);
        let outer = largest(&|stage| self.outer_parameters(stage));
        let of_layers = |of: &dyn Fn(&Layer) -> u64| {
            largest(&|stage| {
                let runs = self.model.runs(self.layers_of(stage));
                runs.iter().map(|(layer, _)| of(layer)).max().unwrap_or(0)
            })
        };
        let layer = of_layers(&|layer| self.parameters(layer).iter().sum());
        let is_f32 = self.data_type == DataType::F32;
        // FSDP keeps only the f32 shard, and casts it as it gathers.
        let (weights, master) = match zero {
            3 => (updated * F32, 0),
            _ => (whole * bytes, if is_f32 { 0 } else { updated * F32 }),
        };
        let (gradients, unsharded) = match (zero, self.layout.pp, self.layout.vp) {
            (3, 1, _) => (updated * F32, (outer + 2 * layer) * bytes),
            (3, ..) => (updated * F32, whole * (bytes + gradient)),
            (2, 1, _) => (updated * gradient, 2 * layer * gradient),
            // One stage's gradients are being reduced while the next one's are added up.
            (2, _, 3..) => {
                let stage = largest(&|stage| self.stage_parameters(stage).iter().sum());
                (updated * gradient, 2 * stage * gradient)
            }
            _ => (whole * gradient, 0),
        };
        let has_loss = stages.iter().any(|&stage| self.has_loss(stage));
        let logits = if has_loss { self.tokens() * self.model.vocabulary } else { 0 };
        let logits = logits.div_ceil(self.layout.tp);
        // The plain loss has the log-softmax and two gradients in f32.
        let loss = logits * if savings.fused_loss { 2 * bytes } else { 3 * F32 };
        let (kept, working) = self.activations(place, savings.recompute);
        let needs = |gradients, activations, loss, temporary: u64| Needs {
            place,
            parts: [
                ("weights", weights),
                ("gradients", gradients),
                ("optimiser state", master + updated * 2 * F32),
                ("unsharded layers", unsharded),
                ("activations", activations),
                ("logits", loss),
                ("temporary tensors", temporary.saturating_add(WORKSPACES)),
            ],
            cache: 0,
        };
        let moments = if traits.accumulates_in_place {
            // Each matmul still hands autograd a gradient, in one buffer for each shape.
            let shapes = of_layers(&|layer| {
                self.parameters(layer)[0] + layer.experts().parameters_each / self.layout.etp
            });
            let table = outer.min(self.model.embedding() / self.layout.tp);
            vec![
                needs(gradients, kept, loss, (shapes + u64::from(has_loss) * table) * bytes),
                needs(gradients, kept, 0, shapes * bytes + working),
                needs(gradients, 0, 0, (shapes + table) * bytes),
            ]
        } else {
            // Gradients are freed after each step, and come back one layer after another.
            let earlier = if self.micro_batches() > 1 { gradients } else { 0 };
            let last_norm = 2 * self.tokens() * self.model.hidden * bytes / self.sequence_shards();
            vec![
                needs(earlier, kept.saturating_add(last_norm), loss, 0),
                needs(earlier, kept, 0, (outer / 2 + layer) * bytes + working),
                needs(gradients, 0, 0, outer * (bytes + gradient) + layer * gradient),
            ]
        };
        let peak = moments.iter().max_by_key(|moment| moment.allocated()).unwrap_or(&moments[0]);
        let wanted = if traits.accumulates_in_place {
            (peak.allocated() as f64 * USUAL_CACHE) as u64
        } else {
            // Blocks of one moment's sizes are of little use at the others.
            let most = |part: usize| moments.iter().map(|each| each.parts[part].1).max();
            let all = (0..peak.parts.len()).filter_map(most).fold(0, u64::saturating_add);
            (all - peak.allocated()).saturating_add(logits * bytes)
        };
        let room = self.budget.saturating_sub(LIBRARY_ROOM).saturating_sub(peak.allocated());
        let cache = wanted.min(room).max(peak.least_bytes().saturating_sub(peak.allocated()));
        Needs { cache, ..peak.clone() }
    }

    /// At the fullest place of the pipeline.
    pub fn needs(&self, savings: Savings) -> Needs {
        let later = (1..self.layout.pp).map(|place| self.needs_at(place, savings));
        later.fold(self.needs_at(0, savings), |fullest, next| {
            if next.allocated() > fullest.allocated() { next } else { fullest }
        })
    }

    /// What the keys that are left to `auto` allow, with the cheapest first.
    pub fn possible_savings(&self) -> Vec<Savings> {
        let fuses = self.framework.traits().fuses;
        let layers = self.model.depth().div_ceil(self.layout.stages());
        let mut kinds = vec![Recompute::None];
        kinds.extend((self.attention == AttentionKernel::Unfused).then_some(Recompute::Attention));
        kinds.push(if fuses { Recompute::Selective } else { Recompute::ByOperation });
        let quarters = (1..4).map(|quarters| layers * quarters / 4).filter(|&count| count > 0);
        kinds.extend(quarters.map(Recompute::Layers).chain([Recompute::Full]));
        kinds.dedup();
        let kinds = self.recompute.map_or(kinds, |stated| vec![stated]);
        let usual = Savings { recompute: kinds[0], fused_loss: self.fused_loss.unwrap_or(fuses) };
        let fused_loss = self.fused_loss.unwrap_or(true);
        let others = kinds.into_iter().map(|recompute| Savings { recompute, fused_loss });
        [usual].into_iter().chain(others.filter(|other| *other != usual)).collect()
    }

    /// How many of the possible savings are too little.
    pub(super) fn savings_needed(&self) -> usize {
        let is_too_little = |savings: &Savings| self.needs(*savings).least_bytes() > self.budget;
        self.possible_savings().into_iter().take_while(is_too_little).count()
    }

    pub fn savings(&self) -> Savings {
        let possible = self.possible_savings();
        possible[self.savings_needed().min(possible.len() - 1)]
    }

    /// With all the savings that are possible.
    pub fn leanest_needs(&self) -> Needs {
        let possible = self.possible_savings();
        self.needs(possible[possible.len() - 1])
    }

    /// Whether it can keep its budget.
    pub fn fits(&self) -> bool {
        self.leanest_needs().least_bytes() <= self.budget
    }

    /// After the library's memory has not fitted beside the job: a budget with which it takes less.
    pub fn tighter_budget(&self) -> Option<u64> {
        let savings = self.savings();
        let needs = self.needs(savings);
        if needs.least_bytes() > self.budget {
            return None;
        }
        if needs.allocated().saturating_add(needs.cache) > needs.least_bytes() {
            return Some(needs.least_bytes());
        }
        (self.possible_savings().last() != Some(&savings)).then(|| needs.least_bytes() - 1)
    }
}

//! What a rank of a training job holds at its peak.

use ringwright_types::operation::DataType;
use ringwright_types::units::GIB;

use super::Layer;
use super::training::{Recompute, Training};

/// Left for the driver, the library and fragmentation when recomputation is chosen.
const RESERVE: u64 = 6 * GIB;
const F32: u64 = 4;

impl Training {
    /// What a layer keeps of one token until the backward pass, in elements.
    fn kept(&self, layer: &Layer, recompute: Recompute) -> u64 {
        let hidden = self.model.hidden;
        let block = layer.feed_forward.unwrap_or_default();
        let (each_norm, matrices) = match recompute {
            Recompute::Full => return hidden.div_ceil(self.sequence_shards()),
            Recompute::Selective => (1, block.matrices.saturating_sub(1)),
            Recompute::None => (2, block.matrices),
        };
        let between =
            each_norm * layer.blocks() * hidden + block.experts.chosen * block.experts.input_width;
        let within = layer.attention.map_or(0, |own| own.queries + 2 * own.keys + own.values)
            + layer.recurrence.map_or(0, |own| own.width)
            + matrices * block.active_width;
        between.div_ceil(self.sequence_shards()) + within.div_ceil(self.layout.tp)
    }

    fn activations(&self, stage: u64, recompute: Recompute) -> u64 {
        let runs = self.model.runs(self.layers_of(stage));
        let bytes = self.data_type.bytes();
        let in_flight = self.micro_batches().min(self.layout.pp - stage);
        let kept: u64 = runs.iter().map(|(layer, count)| count * self.kept(layer, recompute)).sum();
        let working =
            runs.iter().map(|(layer, _)| self.kept(layer, Recompute::None)).max().unwrap_or(0);
        // The loss keeps the logits, and their softmax and gradient in f32.
        let logits = if stage + 1 == self.layout.pp {
            self.model.vocabulary.div_ceil(self.layout.tp) * (bytes + 2 * F32)
        } else {
            0
        };
        self.tokens().saturating_mul(in_flight * kept * bytes + logits.max(working * bytes))
    }

    /// A stage's parameters on one rank, and its share of them among its data-parallel peers.
    pub fn stage_parameters(&self, stage: u64) -> (u64, u64) {
        let peers = self.layout.dp * self.layout.cp;
        let mut all = [self.outer_parameters(stage), 0];
        for (layer, count) in self.model.runs(self.layers_of(stage)) {
            for (all, each) in all.iter_mut().zip(self.parameters(&layer)) {
                *all += count * each;
            }
        }
        (all[0] + all[1], all[0].div_ceil(peers) + all[1].div_ceil(peers / self.layout.ep))
    }

    /// The optimiser is Adam, with weights and both moments in f32.
    pub fn allocations(&self, stage: u64, recompute: Recompute) -> [(&'static str, u64); 5] {
        let zero = self.layout.effective_zero();
        let (whole, shard) = self.stage_parameters(stage);
        let from = |level| if zero >= level { shard } else { whole };
        let bytes = self.data_type.bytes();
        let gradient = self.gradient_type.bytes();
        // FSDP keeps only the f32 shard, and casts it as it gathers.
        let (weight, master) =
            if zero == 3 || self.data_type == DataType::F32 { (F32, 0) } else { (bytes, F32) };
        let runs = self.model.runs(self.layers_of(stage));
        let layer = runs
            .iter()
            .map(|(layer, _)| self.parameters(layer).iter().sum::<u64>())
            .max()
            .unwrap_or(0);
        let outer = self.outer_parameters(stage);
        let unsharded = match zero {
            2 => 2 * layer.max(outer) * gradient,
            3 => 2 * (outer + layer) * bytes + layer * (bytes + gradient),
            _ => 0,
        };
        [
            ("weights", from(3) * weight),
            ("gradients", from(2) * if zero == 3 { F32 } else { gradient }),
            ("optimiser state", from(1) * (master + 2 * F32)),
            ("unsharded layers", unsharded),
            ("activations", self.activations(stage, recompute)),
        ]
    }

    pub fn fullest_stage(&self, recompute: Recompute) -> u64 {
        (0..self.layout.pp).max_by_key(|&stage| self.stage_bytes(stage, recompute)).unwrap_or(0)
    }

    fn stage_bytes(&self, stage: u64, recompute: Recompute) -> u64 {
        let allocations = self.allocations(stage, recompute);
        allocations.iter().map(|each| each.1).fold(0, u64::saturating_add)
    }

    /// On the fullest stage.
    pub fn bytes(&self, recompute: Recompute) -> u64 {
        self.stage_bytes(self.fullest_stage(recompute), recompute)
    }

    pub fn chosen_recompute(&self) -> Recompute {
        let fits = |&recompute: &Recompute| {
            self.bytes(recompute) <= self.gpu.memory.saturating_sub(RESERVE)
        };
        self.recompute
            .or_else(|| Recompute::ALL.iter().copied().find(fits))
            .unwrap_or(Recompute::Full)
    }
}

//! Tensor-parallel serving, as vLLM does it: a prefill, then captured graphs for decoding.

use std::sync::Arc;

use ringwright_sim::catalogue::Gpu;
use ringwright_types::operation::{Collective, DataType};

use super::script::{compute, repeat};
use super::{Layer, Model, Quantisation, Script};
use crate::{Group, Step};

#[derive(Clone, Copy, Debug)]
pub enum Weights {
    Plain(DataType),
    Quantised(Quantisation),
}

#[derive(Clone, Debug)]
pub struct Inference {
    pub model: Model,
    pub tp: u64,
    /// In one prefill.
    pub max_tokens: u64,
    /// Sequences in the largest graph.
    pub max_batch: u64,
    pub data_type: DataType,
    pub weights: Weights,
    pub cache_type: DataType,
    /// The share of the GPU's memory that the server may fill.
    pub utilisation: f64,
    pub efficiency: f64,
    pub gpu: Gpu,
}

impl Inference {
    /// On one rank, as are the next two.
    fn weight_bytes(&self) -> u64 {
        let model = &self.model;
        let all = model.parameters();
        let Quantisation { bits, only_experts } = match self.weights {
            Weights::Plain(data_type) => return all.div_ceil(self.tp) * data_type.bytes(),
            Weights::Quantised(quantisation) => quantisation,
        };
        let quantised =
            if only_experts { model.routed_parameters() } else { all - model.outer_parameters() };
        let plain_bytes = (all - quantised) * self.data_type.bytes();
        (plain_bytes + (quantised as f64 * bits / 8.0) as u64).div_ceil(self.tp)
    }

    /// Heads are copied where there are fewer than ranks.
    pub fn cache_bytes_per_token(&self) -> u64 {
        let blocks = self.model.layers.iter().filter_map(|layer| layer.attention);
        let widths = blocks.map(|block| block.cache_width.div_ceil(self.tp.min(block.cache_heads)));
        widths.sum::<u64>() * self.cache_type.bytes()
    }

    /// What the recurrent layers keep for the largest batch.
    pub fn state_bytes(&self) -> u64 {
        let blocks = self.model.layers.iter().filter_map(|layer| layer.recurrence);
        let elements: u64 = blocks.map(|block| block.state.div_ceil(self.tp)).sum();
        elements.saturating_mul(self.max_batch * self.data_type.bytes())
    }

    /// It takes the longer of multiplying and of reading the weights.
    fn pass(
        &self,
        script: &mut Script,
        group: &Option<Arc<Group>>,
        tokens: u64,
        sequences: u64,
    ) -> Vec<Step> {
        let model = &self.model;
        let flops = tokens as f64 * model.flops(tokens / sequences) / self.tp as f64;
        let seconds = (flops / (self.gpu.flops * self.efficiency))
            .max(self.weight_bytes() as f64 / self.gpu.memory_rate);
        let sum = script.collective(
            group,
            0,
            Collective::AllReduce,
            (tokens * model.hidden, self.data_type),
        );
        let logits = script.collective(
            group,
            0,
            Collective::AllGather,
            (sequences * model.vocabulary, self.data_type),
        );
        let blocks: u64 = model.layers.iter().map(Layer::blocks).sum();
        let block = [compute(seconds / blocks as f64)].into_iter().chain(sum.clone());
        sum.into_iter().chain(repeat(blocks, block.collect())).chain(logits).collect()
    }

    pub fn expand(&self, script: &mut Script) -> Vec<Step> {
        let group = script.group("tp", self.tp, 1);
        let model = &self.model;
        let widest = model.widest_feed_forward();
        let within = widest.matrices * widest.active_width.div_ceil(self.tp);
        let per_token = (4 * model.hidden + within) * self.data_type.bytes();
        let activations = self.max_tokens * per_token
            + self.max_batch * model.vocabulary * 2 * DataType::F32.bytes();
        let allocations =
            script.allocations(&[("weights", self.weight_bytes()), ("activations", activations)]);
        script.set_up.extend(allocations);
        let mut steps = self.pass(script, &group, self.max_tokens, 1);
        let doubling = std::iter::successors(Some(1), |batch| Some(2 * batch))
            .take_while(|&batch| batch < self.max_batch);
        for batch in doubling.chain([self.max_batch]) {
            let name = Arc::<str>::from(format!("decode {batch} of {}", script.earlier_models));
            let pass = self.pass(script, &group, batch, batch);
            script.set_up.push(Step::Capture { name: name.clone(), stream: 0, steps: pass });
            steps.push(Step::Replay { name, stream: 0 });
        }
        steps
    }
}

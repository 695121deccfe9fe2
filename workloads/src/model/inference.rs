//! Tensor-parallel serving, as vLLM does it: a prefill, then captured graphs for decoding.

use std::sync::Arc;

use ringwright_sim::catalogue::Gpu;
use ringwright_types::operation::{Collective, DataType};

use super::script::{compute, repeat};
use super::{Model, Script};
use crate::{Group, Step};

#[derive(Clone, Debug)]
pub struct Inference {
    pub model: Model,
    pub tp: u64,
    /// In one prefill.
    pub max_tokens: u64,
    /// Sequences in the largest graph.
    pub max_batch: u64,
    pub data_type: DataType,
    pub weight_type: DataType,
    /// The share of the GPU's memory that the server may fill.
    pub utilisation: f64,
    pub efficiency: f64,
    pub gpu: Gpu,
}

impl Inference {
    fn weight_bytes(&self) -> u64 {
        self.model.parameters().div_ceil(self.tp) * self.weight_type.bytes()
    }

    /// On one rank. Heads are copied where there are fewer than ranks.
    pub fn cache_bytes_per_token(&self) -> u64 {
        let (width, is_divided) = self.model.cache_width;
        let model = &self.model;
        let shards = if is_divided { self.tp.min(model.key_value_heads) } else { 1 };
        model.layers * width.div_ceil(shards) * self.data_type.bytes()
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
        let flops = tokens as f64 * model.total_flops(tokens / sequences / 2) / self.tp as f64;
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
        let block = [compute(seconds / (2 * model.layers) as f64)].into_iter().chain(sum.clone());
        sum.into_iter().chain(repeat(2 * model.layers, block.collect())).chain(logits).collect()
    }

    pub fn expand(&self, script: &mut Script) -> Vec<Step> {
        let group = script.group("tp", self.tp, 1);
        let model = &self.model;
        let widest =
            model.runs(0..model.layers).iter().map(|run| run.0.active_width).max().unwrap_or(0);
        let per_token =
            (4 * model.hidden + model.matrices * widest.div_ceil(self.tp)) * self.data_type.bytes();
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

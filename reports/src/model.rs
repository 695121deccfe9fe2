//! What a report says of a model's training or serving.

use std::fmt;
use std::time::Duration;

use ringwright_types::units::{Bytes, microseconds};
use ringwright_workloads::Workload;
use ringwright_workloads::model::inference::Inference;
use ringwright_workloads::model::training::{Layout, Training};
use serde::Serialize;

use crate::Memory;

#[derive(Clone, Debug, Serialize)]
pub struct TrainingFigures {
    #[serde(flatten)]
    pub layout: Layout,
    pub recompute: &'static str,
    parameters: u64,
    efficiency: f64,
    pub step_time_us: f64,
    /// What a step would be shorter by if every call took no time.
    pub exposed_communication_us: f64,
    pub tokens_per_second: f64,
    /// The model's own operations, over what the GPUs could do in the time.
    pub mfu: f64,
    /// Whether each different call was simulated once, and the schedule replayed with those times.
    composed: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct InferenceFigures {
    tp: u64,
    parameters: u64,
    /// On each GPU.
    kv_cache_bytes: u64,
    /// In each replica.
    pub kv_cache_tokens: u64,
    /// What recurrent layers keep on each GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_bytes: Option<u64>,
}

impl TrainingFigures {
    pub fn new(
        workload: &Workload,
        job: &Training,
        time_us: f64,
        ideal: Duration,
        composed: bool,
    ) -> Self {
        let steps = job.steps as f64;
        let tokens = job.global_batch as f64 * job.sequence as f64;
        let tokens_per_second = tokens * steps / time_us * 1e6;
        let flops = 3.0 * job.model.flops(job.sequence) * tokens_per_second;
        Self {
            layout: job.layout,
            recompute: job.chosen_recompute().name(),
            parameters: job.model.parameters(),
            efficiency: job.efficiency,
            step_time_us: time_us / steps,
            exposed_communication_us: (time_us - ideal.as_secs_f64() * 1e6).max(0.0) / steps,
            tokens_per_second,
            mfu: flops / (job.gpu.flops * f64::from(workload.ranks)),
            composed,
        }
    }
}

/// What a job that has run out of memory needs in all, since it stops at the first part that fails.
pub fn training_needs(job: &Training) -> String {
    let recompute = job.chosen_recompute();
    let allocations = job.allocations(job.fullest_stage(recompute), recompute);
    let parts = allocations.iter().filter(|(_, bytes)| *bytes > 0);
    let parts = Vec::from_iter(parts.map(|(name, bytes)| format!("{} of {name}", Bytes(*bytes))));
    format!(
        "With recompute {recompute}, the fullest rank needs {} for the model: {}",
        Bytes(job.bytes(recompute)),
        parts.join(", ")
    )
}

impl InferenceFigures {
    pub fn new(server: &Inference, memory: &Memory, ranks_per_gpu: u32) -> Self {
        let room = ((memory.capacity_bytes as f64 * server.utilisation) as u64)
            .saturating_sub(memory.peak_bytes);
        let ranks = u64::from(ranks_per_gpu);
        let state_bytes = server.state_bytes().saturating_mul(ranks);
        let kv_cache_bytes = room.saturating_sub(state_bytes);
        let tokens = (kv_cache_bytes / ranks).checked_div(server.cache_bytes_per_token());
        Self {
            tp: server.tp,
            parameters: server.model.parameters(),
            kv_cache_bytes,
            kv_cache_tokens: tokens.unwrap_or(0),
            state_bytes: Some(state_bytes).filter(|&bytes| bytes > 0),
        }
    }
}

impl fmt::Display for TrainingFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = microseconds(self.step_time_us);
        let exposed = microseconds(self.exposed_communication_us);
        writeln!(
            f,
            "\nTraining of {:.2} billion parameters: {}, recompute {}",
            self.parameters as f64 / 1e9,
            self.layout,
            self.recompute
        )?;
        writeln!(f, "  A step takes {step}, of which {exposed} is exposed communication.")?;
        let [mfu, efficiency] = [self.mfu, self.efficiency].map(|share| 100.0 * share);
        writeln!(
            f,
            "  {:.0} tokens a second and {mfu:.0}% MFU, if compute runs at {efficiency:.0}% of the peak.",
            self.tokens_per_second
        )?;
        if self.composed {
            writeln!(
                f,
                "  Each different call was simulated once, and the schedule replayed with those times."
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for InferenceFigures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "\nServing of {:.2} billion parameters: tp {}",
            self.parameters as f64 / 1e9,
            self.tp
        )?;
        if let Some(bytes) = self.state_bytes {
            writeln!(
                f,
                "  Recurrent layers keep {} on each GPU for the largest batch.",
                Bytes(bytes)
            )?;
        }
        writeln!(
            f,
            "  The KV cache has room for {} on each GPU: {} tokens in a replica.",
            Bytes(self.kv_cache_bytes),
            self.kv_cache_tokens
        )
    }
}

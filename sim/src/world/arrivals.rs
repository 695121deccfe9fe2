//! When each rank reaches a call, so that waiting for a late one is told apart from the transfer.

use std::sync::Arc;

use ringwright_engine::plan::Protocol;
use ringwright_engine::protocol::{PadSet, WorkBatch};
use ringwright_types::Rank;
use rustc_hash::FxHashMap;

use super::World;
use super::flows::{Channel, members, pair};
use crate::Time;

/// One rank's start of a call.
struct Arrival {
    tag: u64,
    at: Time,
    /// The share of its launch's time that it stands for, or 0 if it waits for nobody.
    weight: f64,
}

#[derive(Default)]
pub struct Arrivals {
    /// How many calls each rank has started on each channel.
    started: FxHashMap<(Channel, Rank), u64>,
    /// By channel and number, the calls that some ranks have not started.
    open: FxHashMap<(Channel, u64), Vec<Arrival>>,
}

impl World {
    pub(super) fn note_arrival(&mut self, stream: usize, batch: &WorkBatch) {
        let comm = batch.dev_comm;
        for work in batch.works {
            let channel = (Arc::as_ptr(&comm.comm_topology) as usize, pair(comm, work));
            let plan = &work.execution_plan;
            let is_eager = plan.pad_set == PadSet::Send && plan.plan.protocol == Protocol::Ll;
            let weight = if is_eager { 0.0 } else { 1.0 / batch.works.len() as f64 };
            let started = self.arrivals.started.entry((channel, comm.rank)).or_default();
            *started += 1;
            let key = (channel, *started);
            let call = self.arrivals.open.entry(key).or_default();
            call.push(Arrival { tag: batch.tag, at: self.now, weight });
            if call.len() == 1 {
                self.history.usage_of(batch.tag).calls += 1;
            }
            if call.len() < members(comm, channel.1).len() {
                continue;
            }
            for Arrival { tag, at, weight } in self.arrivals.open.remove(&key).unwrap_or_default() {
                if at < self.now {
                    self.history.usage_of(tag).add_wait(stream, weight * (self.now - at));
                }
            }
        }
    }
}

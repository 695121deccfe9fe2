//! NCCL's work queue, which a graph capture poisons (NVIDIA/nccl 1251; up to 2.21.5).
//!
//! A launch takes a slot of a ring for each channel. A channel is busy while the last slot that the
//! host sent it differs from the last that it acknowledged, and a full ring waits for the busy
//! ones. A captured launch records slots of a private buffer as sent, and none is ever acknowledged.

use ringwright_types::Address;
use rustc_hash::FxHashMap;

use super::{Defect, Launching, Symptom};

#[derive(Clone, Copy, Default)]
struct Channel {
    sent: u64,
    /// Once the GPU has caught up, which is when a waiting host looks.
    acknowledged: u64,
}

#[derive(Default)]
struct Queue {
    produced: u64,
    channels: Vec<Channel>,
}

pub struct WorkQueues {
    depth: u64,
    by_comm_buffer: FxHashMap<Address, Queue>,
}

impl WorkQueues {
    pub fn new(depth: u64) -> Self {
        Self { depth, by_comm_buffer: FxHashMap::default() }
    }
}

impl Defect for WorkQueues {
    fn on_launch(&mut self, &Launching { launch, is_captured, .. }: &Launching) -> Option<Symptom> {
        let slots =
            launch.works.iter().map(|work| work.execution_plan.plan.channels).max()? as usize;
        let depth = self.depth;
        let comm_buffer = launch.dev_comm.peers.get(launch.dev_comm.rank as usize)?.comm_buffer;
        let Queue { produced, channels } = self.by_comm_buffer.entry(comm_buffer).or_default();
        channels.resize(channels.len().max(slots), Channel::default());
        if is_captured {
            for (channel, slot) in channels[..slots].iter_mut().zip(1..) {
                channel.sent = slot;
            }
            return None;
        }
        if *produced % depth + slots as u64 > depth {
            *produced = produced.next_multiple_of(depth);
        }
        let busy = || channels.iter().filter(|channel| channel.sent != channel.acknowledged);
        let floor = busy().map(|channel| channel.acknowledged).min();
        if floor.is_some_and(|floor| *produced + slots as u64 > floor + depth) {
            return Some(Symptom {
                cause: format!(
                    "the host spins for room in NCCL's work queue, which has gone round its {depth} \
                     slots: a graph capture left {} channels looking busy, and no later call has used them",
                    busy().count()
                ),
                remedies: &[
                    "Use NCCL 2.22 or later.",
                    "After capturing, make one plain call as large as the largest captured one.",
                ],
            });
        }
        for channel in &mut channels[..slots] {
            *produced += 1;
            *channel = Channel { sent: *produced, acknowledged: *produced };
        }
        None
    }
}

//! Trying a communicator's network with real bytes, in the memory that its calls will use.
//!
//! Each rank puts a pattern into the scratch of the same local rank on the next node. A driver may
//! register a GPU's memory without an error, and still drop what a NIC writes there.

use std::sync::Arc;
use std::time::Duration;

use ringwright_types::units::KIB;
use ringwright_types::{Error, Rank, Result};

use super::status::CommStatus;
use crate::memory::{Allocation, MappedPeers};
use crate::plan::{PUT_DONE, Phase};
use crate::protocol::layout::{has_reached, semaphore_word};
use crate::protocol::proxy::{Command, NetOffset, NetworkMemory, Put, Route, Signal};

const DEADLINE: Duration = Duration::from_secs(10);
/// It is more than travels inline, and more than one packet of any network.
const PATTERN_BYTES: u64 = 64 * KIB;
/// Calls are numbered from 1.
const SEQUENCE: u64 = 0;
const ARRIVED: u8 = Phase::Reduce.data_ready();

pub(super) struct NetProbe {
    status: Arc<CommStatus>,
    mapped: Arc<MappedPeers>,
    receiver: Option<Rank>,
    sender: Option<Rank>,
    bytes: u64,
    deadline: Duration,
}

impl NetProbe {
    /// Returns `None` for a communicator without a network.
    pub fn begin(status: &Arc<CommStatus>, now: Duration) -> Option<Result<Self>> {
        let dev_comm = &status.dev_comm;
        let ranks = dev_comm.layout.ranks;
        dev_comm.layout.resources.network?;
        let distance = dev_comm.comm_topology.topology.ranks_per_node;
        let if_remote = |peer: Rank| Some(peer % ranks).filter(|&peer| dev_comm.is_remote(peer));
        let probe = Self {
            status: status.clone(),
            mapped: status.mapped_peers.clone()?,
            receiver: if_remote(dev_comm.rank + distance),
            sender: if_remote(dev_comm.rank + ranks - distance),
            bytes: PATTERN_BYTES.min(dev_comm.layout.resources.scratch_bytes / 2),
            deadline: now + DEADLINE,
        };
        Some(probe.send().map(|()| probe))
    }

    /// The allocation whose scratch large messages use, and where that starts.
    fn scratch(&self) -> (&Allocation, NetOffset) {
        let layout = &self.status.dev_comm.layout;
        match self.mapped.net_buffer() {
            Some(net_buffer) if layout.resources.network == Some(NetworkMemory::Host) => {
                (net_buffer, NetOffset::in_net_buffer(layout.net_scratch()))
            }
            _ => (self.mapped.comm_buffer(), NetOffset(layout.scratch())),
        }
    }

    /// It differs between communicators, since their memory is reused.
    fn pattern(&self, sender: Rank) -> Vec<u64> {
        let seed = self.status.info.id as u64 ^ u64::from(sender) << 32;
        (1..=self.bytes / 8).map(|word| (seed ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)).collect()
    }

    fn send(&self) -> Result<()> {
        let dev_comm = &self.status.dev_comm;
        let Some((peer, transport)) = self.receiver.zip(dev_comm.transport.as_ref()) else {
            return Ok(());
        };
        let (memory, source) = self.scratch();
        let bytes: Vec<u8> =
            self.pattern(dev_comm.rank).into_iter().flat_map(u64::to_ne_bytes).collect();
        memory.write(source.offset(), &bytes)?;
        let put = Put {
            source,
            destination: source.plus(self.bytes),
            bytes: self.bytes as u32,
            number: 1,
            signal: Some(Signal { semaphore: ARRIVED, count: 1 }),
        };
        transport
            .push(Command::Put(Route { peer, own_row: 0, peer_row: 0, sequence: SEQUENCE }, put));
        Ok(())
    }

    fn is_signalled(&self, peer: Option<Rank>, semaphore: u8) -> bool {
        let Some((peer, net_buffer)) = peer.zip(self.mapped.net_buffer()) else { return true };
        let offset = self.status.dev_comm.layout.net_semaphore(0, peer, semaphore);
        has_reached(net_buffer.load_word(offset), semaphore_word(SEQUENCE, 1))
    }

    /// Returns this rank's result, once it has one.
    pub fn poll(&self, now: Duration) -> Option<Result<()>> {
        let transport = self.status.dev_comm.transport.as_ref()?;
        transport.progress();
        if let Some(cause) = transport.error() {
            return Some(Err(Error::Unavailable(cause)));
        }
        if self.is_signalled(self.sender, ARRIVED) && self.is_signalled(self.receiver, PUT_DONE) {
            return Some(self.check_pattern());
        }
        let cause = format!("a test message over {} never arrived", transport.name());
        (now >= self.deadline).then_some(Err(Error::Unavailable(cause)))
    }

    fn check_pattern(&self) -> Result<()> {
        let Some(sender) = self.sender else { return Ok(()) };
        let (memory, start) = self.scratch();
        let expected = self.pattern(sender);
        let mut arrived = vec![0; expected.len()];
        memory.read_words(start.offset() + self.bytes, &mut arrived)?;
        if arrived != expected {
            return Err(Error::Unavailable("a test message arrived with wrong bytes".into()));
        }
        Ok(())
    }
}

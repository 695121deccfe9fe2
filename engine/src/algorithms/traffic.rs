//! What an algorithm sends through the network, from which follow its time and its chunks.
//!
//! More chunks spread the work within a node over more channels, and a small one travels without a
//! rendezvous. But each is a message of its own, which occupies the NIC for a fixed time.

use ringwright_types::operation::{Collective, Operation};
use ringwright_types::units::KIB;

use crate::protocol::proxy::INLINE_BYTES;
use crate::topology::{Links, Topology};

/// About the largest chunk that scratch has room for when a node has eight ranks.
const LARGEST_CHUNK: f64 = (176 * KIB) as f64;
/// The channels that a GPU usually has. A cost may not depend on a communicator's own.
const USUAL_CHANNELS: f64 = 32.0;
/// The bytes a second that one channel reads and writes together.
pub const CHANNEL_RATE: f64 = 50e9;

/// One rank's share of a call.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// The bytes of one message, over all chunks.
    pub bytes: f64,
    /// The chunks that one message joins.
    pub parts: f64,
    /// The times that a chunk crosses the network, one after another.
    pub crossings: f64,
    /// The messages that pass a NIC one after another on a chunk's way.
    pub messages_on_path: f64,
    /// The messages that the busiest NIC has for each chunk.
    pub messages: f64,
    /// The messages by which each chunk's end follows that of the one before.
    pub messages_between_chunks: f64,
    /// Whether a channel starts its next chunk before the last has made all its crossings.
    pub is_pipelined: bool,
    /// The channels that work on each chunk.
    pub channels_per_group: f64,
    /// The remote peers that it shakes hands with.
    pub peers: f64,
    /// The bytes that its channels read and write.
    pub local_bytes: f64,
    /// The bytes that it sends to the other ranks of its node.
    pub node_bytes: f64,
}

impl Traffic {
    /// One message with a rail's share, and the work of dividing the call among a node's rails.
    pub fn of_rail(operation: &Operation, topology: &Topology) -> Self {
        let size = operation.size(topology.ranks) as f64;
        let local_ranks = f64::from(topology.ranks_per_node);
        let passes = if operation.collective == Collective::AllReduce { 2.0 } else { 1.0 };
        let node_bytes = passes * size * (local_ranks - 1.0) / local_ranks;
        Self {
            bytes: size / local_ranks,
            parts: 1.0,
            crossings: 1.0,
            messages_on_path: 1.0,
            messages: 1.0,
            messages_between_chunks: 1.0,
            is_pipelined: false,
            channels_per_group: 1.0,
            peers: 1.0,
            local_bytes: 3.0 * node_bytes,
            node_bytes,
        }
    }

    /// Estimated seconds with the best number of chunks.
    pub fn time(&self, links: &Links) -> f64 {
        self.best(links).0
    }

    /// The channel groups that take the best number of chunks.
    pub fn channel_groups(&self, links: &Links) -> u32 {
        self.best(links).1 as u32
    }

    fn best(&self, links: &Links) -> (f64, f64) {
        let fewest = (self.bytes / self.parts / LARGEST_CHUNK).ceil().max(1.0);
        let just_inline = (self.bytes / INLINE_BYTES as f64).ceil().max(fewest);
        let doubled = (0..=6).map(|doublings| fewest.max(f64::from(1 << doublings)));
        let choices = doubled.chain([just_inline.min(fewest.max(USUAL_CHANNELS))]);
        let timed = choices.map(|chunks| (self.time_with(chunks, links), chunks));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are choices")
    }

    fn time_with(&self, chunks: f64, links: &Links) -> f64 {
        let bytes = self.bytes / chunks;
        let message = (bytes / links.network_rate).max(links.message_time);
        let rendezvous = if bytes > INLINE_BYTES as f64 { links.rendezvous_latency } else { 0.0 };
        let crossing = links.network_latency + rendezvous;
        let groups = chunks.min((USUAL_CHANNELS / self.channels_per_group).max(1.0));
        let local = self.local_bytes / (groups * self.channels_per_group) / CHANNEL_RATE;
        let turns = if self.is_pipelined { 1.0 } else { chunks / groups };
        let latest_chunk = turns * (self.crossings * crossing + self.messages_on_path * message)
            + (chunks / turns - 1.0) * self.messages_between_chunks * message
            + local;
        let busiest_link = (chunks * self.messages * message)
            .max(self.node_bytes / links.all_pairs_rate)
            + crossing
            + local * groups / chunks;
        let handshake = links.network_latency + self.peers * links.message_time;
        handshake + latest_chunk.max(busiest_link)
    }
}

//! Ranks as a grid of nodes and local ranks, which algorithms across nodes are written for.

use super::PlanRequest;
use crate::plan::{Builder, Index, LocalSlots, Peers, Sharding, SlotCounts, Slots};

/// A rank's place among equal nodes of consecutive ranks. Ranks with the same local rank form a rail.
#[derive(Clone, Copy)]
pub struct Grid {
    pub(super) nodes: u32,
    pub(super) ranks_per_node: u32,
    pub(super) node: u32,
    pub(super) local_rank: u32,
    /// A local rank whose rail carries nothing.
    pub(super) idle_local_rank: Option<u32>,
}

impl Grid {
    pub fn new(request: &PlanRequest, size: u32) -> Self {
        Self {
            nodes: request.ranks() / size,
            ranks_per_node: size,
            node: request.rank / size,
            local_rank: request.rank % size,
            idle_local_rank: None,
        }
    }

    pub(super) fn local_ranks(self) -> Peers {
        Peers::range(self.node * self.ranks_per_node, self.ranks_per_node)
    }

    /// The members whose rails are used.
    pub(super) fn relays(self) -> Peers {
        let Some(idle) = self.idle_local_rank else { return self.local_ranks() };
        let local_ranks =
            Index::cycle(i64::from(idle) + 1, 0, self.ranks_per_node).across_members();
        Peers {
            rank: Index { base: self.node * self.ranks_per_node, ..local_ranks },
            count: self.ranks_per_node - 1,
        }
    }

    /// This rank's place among them.
    pub(super) fn relay_number(self) -> Option<u32> {
        self.idle_local_rank.map_or(Some(self.local_rank), |idle| {
            ((self.local_rank + self.ranks_per_node - idle) % self.ranks_per_node).checked_sub(1)
        })
    }

    /// The rank with this local rank in `node`, counted round the ring of nodes.
    pub(super) fn rail(self, node: u32) -> Peers {
        Peers::one(node % self.nodes * self.ranks_per_node + self.local_rank)
    }

    /// Slots for messages from local peers, if they send any.
    pub(super) fn local_peer_slots(self, used: bool) -> u32 {
        if used { self.ranks_per_node - 1 } else { 0 }
    }

    /// A builder that has the local ranks in its handshake.
    pub fn builder(self, request: &PlanRequest, slots: Slots) -> Builder {
        let mut builder = Builder::new(request.rank, request.protocol, slots);
        builder.handshake_with(self.local_ranks());
        builder
    }

    /// A builder for edges that form no cycle, with its slots. It has just one slot for each peer if
    /// the network needs larger chunks.
    pub(super) fn acyclic_builder(
        self,
        request: &PlanRequest,
        slots: Slots,
        sharding: Sharding,
        channels_per_group: u32,
    ) -> (Builder, SlotCounts) {
        if !request.needs_larger_chunks(sharding, slots.counts(), channels_per_group) {
            return (self.builder(request, slots), slots.counts());
        }
        let has_root = request.operation.collective.has_root();
        let local = if has_root { LocalSlots::Unpipelined } else { LocalSlots::Shared };
        let slots = Slots { local, ..slots };
        (self.builder(request, slots).unpipelined(), slots.counts_at_depth(1))
    }
}

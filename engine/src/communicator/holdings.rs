//! The ranks' arenas and pools: allocating them, reaching them, and trying that with real bytes.

use std::sync::Arc;

use super::{Identity, Membership};
use crate::arena::{self, Layout, PEER_BYTES, POOL_UNIT, Peer, status};
use crate::context::Allocation;
use crate::device::{Handle, Residence};
use crate::limit::Limit;
use crate::{Address, Error, Rank, Result};

pub(super) struct Holding {
    pub arena: Allocation,
    _status: Allocation,
    pool: Option<Arc<Allocation>>,
    handles: [Option<Handle>; 3],
}

/// Every rank holds everyone's memory, because a peer may write to an arena for as long as it is
/// a member.
#[derive(Default)]
pub(super) struct Holdings {
    pub of_ranks: Vec<Holding>,
    /// The addresses as their owners see them.
    exported: Arc<[Peer]>,
}

/// What memory takes besides itself when other processes map it, or NICs do.
fn limits(members: &Membership, residence: Residence) -> Vec<Limit> {
    let (topology, on_host) = (&members.topology, residence == Residence::Host);
    let mapped = (on_host && !topology.one_process).then_some(Limit::SharedMemory);
    let registered = if on_host { Limit::LockedMemory } else { Limit::Bar1 };
    mapped.into_iter().chain((topology.nodes > 1).then_some(registered)).collect()
}

impl Holding {
    pub fn new(
        own: &Identity,
        members: &Membership,
        layout: &Layout,
        retries: u32,
    ) -> Result<Self> {
        let (context, device) = (&own.context, &own.context.device);
        let place = (layout.residence, &limits(members, layout.residence)[..]);
        // Later communicators need room too, so only the leanest arena may take most of it.
        if context.policy.layout(members, retries + 1).is_some() {
            context.require_plenty(layout.bytes(), place)?;
        }
        let arena = context.allocate_for_lanes(own.owner(), "arena", layout.bytes(), place)?;
        device.zero(arena.address(), layout.slab())?;
        let status = context.allocate_unlisted(status::BYTES, Residence::Host)?;
        (0..status::BYTES)
            .step_by(8)
            .for_each(|word| device.store_word(status.address() + word, 0));
        let pool = context.pool(place, retries)?;
        let export = |memory: &Allocation| device.export(memory.address(), layout.residence);
        let handles = [
            Some(export(&arena)?),
            pool.as_deref().map(export).transpose()?,
            Some(device.export(status.address(), Residence::Host)?),
        ];
        Ok(Self { arena, _status: status, pool, handles })
    }

    /// The units that channels can claim.
    pub fn pool_units(&self) -> u32 {
        self.pool.as_ref().map_or(0, |pool| pool.bytes() / POOL_UNIT - 1) as u32
    }

    fn peer(&self, address: impl Fn(&Handle) -> Result<Address>) -> Result<Peer> {
        let [arena, pool, status] =
            self.handles.each_ref().map(|each| each.as_ref().map_or(Ok(0), &address));
        Ok(Peer { arena: arena?, pool: pool?, status: status? })
    }
}

fn probe_word(peers: &[Peer], receiver: Rank, sender: Rank) -> Address {
    peers[receiver as usize].arena + arena::PEERS + PEER_BYTES * u64::from(sender) + arena::PROBE
}

fn token(sender: Rank) -> u64 {
    (u64::from(sender) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Holdings {
    pub fn new(of_ranks: Vec<Holding>) -> Arc<Self> {
        let own_view = |each: &Holding| each.peer(|handle| Ok(handle.address)).ok();
        Arc::new(Self { exported: of_ranks.iter().filter_map(own_view).collect(), of_ranks })
    }

    /// Imports the peers' memory, and sends each of the node's a probe.
    pub fn reach(
        &self,
        own: &Identity,
        members: &Membership,
        residence: Residence,
    ) -> Result<Arc<[Peer]>> {
        let device = &own.context.device;
        let import = |holding: &Holding| holding.peer(|handle| device.import(handle));
        let peers = if device.info().one_address_space {
            let mut mates = members.node_of(own.rank).iter();
            mates.try_for_each(|&mate| import(&self.of_ranks[mate as usize]).map(drop))?;
            self.exported.clone()
        } else {
            self.of_ranks.iter().map(import).collect::<Result<_>>()?
        };
        if own.context.policy.probes() {
            let source = probe_word(&peers, own.rank, own.rank);
            device.write_word(source, token(own.rank))?;
            let send = |peer| device.probe(source, probe_word(&peers, peer, own.rank), residence);
            members.probed_by(own.rank).try_for_each(send)?;
        }
        Ok(peers)
    }
}

/// Once all ranks have sent their probes, checks this rank's. Then lists the peers in its arena,
/// where kernels look them up.
pub(super) fn confirm(own: &Identity, members: &Membership, peers: &[Peer]) -> Result<()> {
    let device = &own.context.device;
    for sender in members.probed_by(own.rank).filter(|_| own.context.policy.probes()) {
        let mut arrived = [0];
        device.read_words(probe_word(peers, own.rank, sender), &mut arrived)?;
        if arrived != [token(sender)] {
            let sender = members.world_ranks[sender as usize];
            return Err(Error::Driver(format!("a test write from rank {sender} never arrived")));
        }
    }
    if device.info().one_address_space {
        return Ok(());
    }
    let words = peers.iter().flat_map(|peer| [peer.arena, peer.pool, peer.status, 0]);
    let table: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
    device.write(peers[own.rank as usize].arena + arena::PEERS, &table)
}

//! The ranks' arenas and pools: allocating them, reaching them, and trying that with real bytes.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Identity, Membership, loans};
use crate::arena::{self, Layout, PEER_BYTES, POOL_UNIT, Peer, status};
use crate::context::{Allocation, Context, Placement};
use crate::desk::Desk;
use crate::device::{Handle, Residence};
use crate::limit::Limit;
use crate::pool::Pool;
use crate::{Address, Error, Rank, Result};

/// One rank's memory.
pub(super) struct Owned {
    arena: Allocation,
    status: Allocation,
    pool: Option<Arc<Pool>>,
    desk: Option<Allocation>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Holding {
    /// Of the arena, the pool and the status block.
    handles: [Option<Handle>; 3],
    /// A peer may write to an arena for as long as it is a member, so ranks that meet within a
    /// process all hold each other's memory. Otherwise the network sees to that.
    #[serde(skip)]
    pub owned: Option<Arc<Owned>>,
}

pub(super) struct Holdings {
    of_ranks: Vec<Holding>,
    /// The addresses as their owners see them.
    exported: Arc<[Peer]>,
}

/// All the memory that one rank's lanes can touch.
pub(super) struct Tenure {
    context: Arc<Context>,
    own: Arc<Owned>,
    _all: Arc<Holdings>,
    pub peers: Arc<[Peer]>,
    imports: Vec<Address>,
    /// Stand-ins for the status blocks of remote peers.
    mirrors: Option<Allocation>,
}

fn status_blocks(context: &Arc<Context>, bytes: u64, is_shared: bool) -> Result<Allocation> {
    let place = Placement { residence: Residence::Host, is_shared, limit: None };
    let blocks = context.allocate_placed(bytes, place)?;
    (0..blocks.bytes())
        .step_by(8)
        .for_each(|word| context.device.store_word(blocks.address() + word, 0));
    Ok(blocks)
}

impl Holding {
    pub fn new(
        own: &Identity,
        members: &Membership,
        layout: &Layout,
        retries: u32,
    ) -> Result<Self> {
        let (context, device, residence) = (&own.context, &own.context.device, layout.residence);
        let process = |rank: &Rank| members.locations[*rank as usize].process;
        let is_shared = !layout.over_network
            && members.node_of(own.rank).iter().any(|mate| process(mate) != process(&own.rank));
        let registered =
            if residence == Residence::Host { Limit::LockedMemory } else { Limit::Bar1 };
        let place = Placement {
            residence,
            is_shared,
            limit: (members.topology.nodes > 1).then_some(registered),
        };
        let arena_place = Placement { residence: layout.arena_residence(), ..place };
        // Later communicators need room too, so only the leanest arena may take most of it.
        if context.policy.layout(members, retries + 1).is_some() {
            context.require_plenty(layout.bytes(), arena_place)?;
        }
        let arena =
            context.allocate_for_lanes(own.owner(), "arena", layout.bytes(), arena_place)?;
        device.zero(arena.address(), layout.slab())?;
        let (status, pool) = (
            status_blocks(
                context,
                if members.may_lend(layout) { loans::BYTES } else { status::BYTES },
                is_shared,
            )?,
            context.pool(place, layout.desk.is_some(), retries)?,
        );
        let open = |desk: Desk| {
            let memory = context.allocate_for_lanes(
                own.owner(),
                "steps",
                desk.bytes(),
                Residence::Host.into(),
            )?;
            device.zero(memory.address(), Desk::order(desk.workers)).map(|()| memory)
        };
        let desk = layout.desk.map(open).transpose()?;
        let export = |memory: &Allocation, residence| match layout.over_network {
            true => Ok(Handle {
                owner: context.location,
                residence,
                address: memory.address(),
                key: Vec::new(),
            }),
            false => device.export(memory.address(), residence),
        };
        let handles = [
            Some(export(&arena, arena_place.residence)?),
            pool.as_deref().map(|pool| export(&pool.memory, residence)).transpose()?,
            Some(export(&status, Residence::Host)?),
        ];
        Ok(Self { handles, owned: Some(Arc::new(Owned { arena, status, pool, desk })) })
    }

    fn peer(&self, mut address: impl FnMut(&Handle) -> Result<Address>) -> Result<Peer> {
        let [arena, pool, status] =
            self.handles.each_ref().map(|each| each.as_ref().map_or(Ok(0), &mut address));
        Ok(Peer { arena: arena?, pool: pool?, status: status? })
    }
}

impl Holdings {
    pub fn new(of_ranks: Vec<Holding>) -> Arc<Self> {
        let own_view = |each: &Holding| each.peer(|handle| Ok(handle.address)).ok();
        Arc::new(Self { exported: of_ranks.iter().filter_map(own_view).collect(), of_ranks })
    }
}

fn token(sender: Rank) -> u64 {
    (u64::from(sender) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The peers whose links this rank tries.
fn probed(own: &Identity, members: &Membership, layout: &Layout) -> impl Iterator<Item = Rank> {
    let is_tried = own.context.policy.probes() && !layout.over_network;
    members.probed_by(own.rank).filter(move |_| is_tried)
}

impl Tenure {
    /// Imports the peers' memory, and sends each of the node's a probe.
    pub fn reach(
        identity: &Identity,
        (members, layout): (&Membership, &Layout),
        own: Arc<Owned>,
        all: Arc<Holdings>,
    ) -> Result<Arc<Self>> {
        let (context, device, rank) = (&identity.context, &identity.context.device, identity.rank);
        let (peers, imports) = (all.exported.clone(), Vec::new());
        let mut tenure = Self {
            context: context.clone(),
            own,
            _all: all.clone(),
            peers,
            imports,
            mirrors: None,
        };
        if device.info().one_address_space && members.addresses.is_empty() {
            let try_import = |&mate: &Rank| {
                all.of_ranks[mate as usize].peer(|handle| device.import(handle)).map(drop)
            };
            members.node_of(rank).iter().try_for_each(try_import)?;
        } else {
            let import =
                |(peer, holding): (Rank, &Holding)| match members.is_remote(layout, rank, peer) {
                    true => Ok(Peer {
                        status: tenure.mirror(peer, layout.ranks)?,
                        ..all.exported[peer as usize]
                    }),
                    false => holding.peer(|handle| tenure.import(handle)),
                };
            tenure.peers = (0..).zip(&all.of_ranks).map(import).collect::<Result<_>>()?;
        }
        let source = tenure.probe_word(layout, rank, rank);
        if probed(identity, members, layout).next().is_some() {
            device.write_word(source, token(rank))?;
        }
        probed(identity, members, layout).try_for_each(|peer| {
            device.probe(source, tenure.probe_word(layout, peer, rank), layout.residence)
        })?;
        Ok(Arc::new(tenure))
    }

    fn import(&mut self, handle: &Handle) -> Result<Address> {
        let (device, address) = (&self.context.device, self.context.device.import(handle)?);
        self.imports
            .extend((handle.owner.process != device.info().location.process).then_some(address));
        Ok(address)
    }

    fn mirror(&mut self, peer: Rank, ranks: u32) -> Result<Address> {
        let mirrors = self.mirrors.take().map_or_else(
            || status_blocks(&self.context, status::BYTES * u64::from(ranks), false),
            Ok,
        )?;
        Ok(self.mirrors.insert(mirrors).address() + status::BYTES * u64::from(peer))
    }

    /// It is in a device's memory if the data will be. A stepped pool's first unit is spare.
    fn probe_word(&self, layout: &Layout, receiver: Rank, sender: Rank) -> Address {
        let Peer { arena, pool, .. } = self.peers[receiver as usize];
        match pool != 0 && layout.residence != layout.arena_residence() {
            true => pool + 8 * u64::from(sender) % POOL_UNIT,
            false => arena + arena::PEERS + PEER_BYTES * u64::from(sender) + arena::PROBE,
        }
    }

    /// Once all ranks have sent their probes, checks this rank's. Then lists the peers in its
    /// arena, where kernels look them up.
    pub fn confirm(&self, own: &Identity, members: &Membership, layout: &Layout) -> Result<()> {
        let device = &self.context.device;
        [&self.own.arena, &self.own.status].iter().for_each(|memory| device.seal(memory.address()));
        for sender in probed(own, members, layout) {
            let mut arrived = [0];
            device.read_words(self.probe_word(layout, own.rank, sender), &mut arrived)?;
            if arrived != [token(sender)] {
                let sender = members.world_ranks[sender as usize];
                return Err(Error::Driver(format!(
                    "a test write from rank {sender} never arrived"
                )));
            }
        }
        if device.info().one_address_space {
            return Ok(());
        }
        let words = self.peers.iter().flat_map(|peer| [peer.arena, peer.pool, peer.status, 0]);
        let table: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        device.write(self.own.arena.address() + arena::PEERS, &table)
    }

    pub fn pool(&self) -> Option<&Pool> {
        self.own.pool.as_deref()
    }

    pub fn desk(&self) -> Address {
        self.own.desk.as_ref().map_or(0, Allocation::address)
    }

    /// What remote peers write to, if there are any.
    pub fn writable(&self) -> Vec<Range<Address>> {
        let memories = [&self.own.arena].into_iter().chain(self.pool().map(|pool| &pool.memory));
        let range = |memory: &Allocation| memory.address()..memory.address() + memory.bytes();
        memories.filter(|_| self.mirrors.is_some()).map(range).collect()
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        self.imports.iter().for_each(|&address| self.context.device.close(address));
    }
}

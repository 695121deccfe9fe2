//! The ranks' arenas and pools: allocating them, reaching them, and trying that with real bytes.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Identity, Membership, loans};
use crate::arena::{self, Layout, PEER_BYTES, POOL_UNIT, Peer, status};
use crate::context::{Allocation, Context, Placement};
use crate::desk::Desk;
use crate::device::{Handle, Residence};
use crate::launch::PoolTable;
use crate::limit::Limit;
use crate::pool::Pool;
use crate::{Address, Error, Rank, Result};

/// One rank's memory.
pub(super) struct Owned {
    arena: Allocation,
    status: Allocation,
    /// It is given back while the communicator is suspended.
    pool: Mutex<Option<Arc<Pool>>>,
    desk: Option<Allocation>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Holding {
    arena: Handle,
    status: Handle,
    pool: Option<Handle>,
    /// A peer may write to an arena for as long as it is a member, so ranks that meet within a
    /// process all hold each other's memory. Otherwise the network sees to that.
    #[serde(skip)]
    pub owned: Option<Arc<Owned>>,
}

pub(super) struct Holdings {
    of_ranks: Vec<Holding>,
    /// The addresses as their owners see them.
    exported: Arc<[Peer]>,
    pools: PoolHandles,
}

/// Every rank's pool, exported.
pub(super) struct PoolHandles {
    of_ranks: Vec<Option<Handle>>,
    /// The addresses as their owners see them.
    exported: Arc<[Address]>,
}

/// All the memory that one rank's lanes can touch.
pub(super) struct Tenure {
    context: Arc<Context>,
    own: Arc<Owned>,
    all: Arc<Holdings>,
    pub peers: Arc<[Peer]>,
    imports: Vec<Address>,
    pool_imports: Mutex<Vec<Address>>,
    /// Where this rank sees each rank's pool, or 0.
    pools: Mutex<Arc<[Address]>>,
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

/// Where a rank's pool goes. Its arena goes there too, unless plans run in steps.
fn pool_placement(own: &Identity, members: &Membership, layout: &Layout) -> Placement {
    let process = |rank: Rank| members.locations[rank as usize].process;
    let has_other_processes =
        members.node_of(own.rank).iter().any(|&mate| process(mate) != process(own.rank));
    let residence = layout.residence;
    let registered = if residence == Residence::Host { Limit::LockedMemory } else { Limit::Bar1 };
    Placement {
        residence,
        is_shared: has_other_processes && !layout.over_network,
        limit: (members.topology.nodes > 1).then_some(registered),
    }
}

fn export(
    context: &Context,
    layout: &Layout,
    memory: &Allocation,
    residence: Residence,
) -> Result<Handle> {
    let address = memory.address();
    if layout.over_network {
        return Ok(Handle { owner: context.location, residence, address, key: Vec::new() });
    }
    context.device.export(address, residence)
}

fn export_pool(context: &Context, layout: &Layout, pool: Option<&Pool>) -> Result<Option<Handle>> {
    pool.map(|pool| export(context, layout, &pool.memory, layout.residence)).transpose()
}

impl Holding {
    pub fn new(
        own: &Identity,
        members: &Membership,
        layout: &Layout,
        retries: u32,
    ) -> Result<Self> {
        let context = &own.context;
        let place = pool_placement(own, members, layout);
        let arena_place = Placement { residence: layout.arena_residence(), ..place };
        // Later communicators need room too, so only the leanest arena may take most of it.
        if context.policy.layout(members, retries + 1).is_some() {
            context.require_plenty(layout.bytes(), arena_place)?;
        }
        let arena =
            context.allocate_for_lanes(own.owner(), "arena", layout.bytes(), arena_place)?;
        context.device.zero(arena.address(), layout.slab())?;
        let status_bytes = if members.may_lend(layout) { loans::BYTES } else { status::BYTES };
        let status = status_blocks(context, status_bytes, place.is_shared)?;
        let pool = context.pool(place, layout.desk.is_some(), retries)?;
        let open = |desk: Desk| {
            let host = Residence::Host.into();
            let memory = context.allocate_for_lanes(own.owner(), "steps", desk.bytes(), host)?;
            context.device.zero(memory.address(), Desk::order(desk.workers)).map(|()| memory)
        };
        let desk = layout.desk.map(open).transpose()?;
        Ok(Self {
            arena: export(context, layout, &arena, arena_place.residence)?,
            pool: export_pool(context, layout, pool.as_deref())?,
            status: export(context, layout, &status, Residence::Host)?,
            owned: Some(Arc::new(Owned { arena, status, pool: Mutex::new(pool), desk })),
        })
    }
}

impl Holdings {
    pub fn new(of_ranks: Vec<Holding>) -> Arc<Self> {
        let own_view =
            |each: &Holding| Peer { arena: each.arena.address, status: each.status.address };
        let exported = of_ranks.iter().map(own_view).collect();
        let pools = PoolHandles::new(of_ranks.iter().map(|each| each.pool.clone()).collect());
        Arc::new(Self { of_ranks, exported, pools })
    }
}

impl PoolHandles {
    pub fn new(of_ranks: Vec<Option<Handle>>) -> Self {
        let address = |pool: &Option<Handle>| pool.as_ref().map_or(0, |handle| handle.address);
        Self { exported: of_ranks.iter().map(address).collect(), of_ranks }
    }
}

/// Whether all ranks see all memory at its owner's addresses.
fn shares_addresses(context: &Context, members: &Membership) -> bool {
    context.device.info().one_address_space && members.addresses.is_empty()
}

/// Adds the mapping to `imports` if it will have to be closed.
fn import(context: &Context, handle: &Handle, imports: &mut Vec<Address>) -> Result<Address> {
    let address = context.device.import(handle)?;
    if handle.owner.process != context.device.info().location.process {
        imports.push(address);
    }
    Ok(address)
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
        let Identity { ref context, rank, .. } = *identity;
        let device = &context.device;
        let mut tenure = Self {
            context: context.clone(),
            own,
            all: all.clone(),
            peers: all.exported.clone(),
            imports: Vec::new(),
            pool_imports: Mutex::default(),
            pools: Mutex::default(),
            mirrors: None,
        };
        if shares_addresses(context, members) {
            for &mate in members.node_of(rank) {
                device.import(&all.of_ranks[mate as usize].arena)?;
                device.import(&all.of_ranks[mate as usize].status)?;
            }
        } else {
            let mut peers = all.exported.to_vec();
            for ((number, peer), holding) in (0..).zip(&mut peers).zip(&all.of_ranks) {
                if members.is_remote(layout, rank, number) {
                    peer.status = tenure.mirror(number, layout.ranks)?;
                } else {
                    peer.arena = import(context, &holding.arena, &mut tenure.imports)?;
                    peer.status = import(context, &holding.status, &mut tenure.imports)?;
                }
            }
            tenure.peers = peers.into();
        }
        tenure.map_pools(rank, members, layout, &tenure.all.pools)?;
        let source = tenure.probe_word(layout, rank, rank);
        if probed(identity, members, layout).next().is_some() {
            device.write_word(source, token(rank))?;
        }
        probed(identity, members, layout).try_for_each(|peer| {
            device.probe(source, tenure.probe_word(layout, peer, rank), layout.residence)
        })?;
        Ok(Arc::new(tenure))
    }

    /// Imports the pools of the peers that share memory with `rank`.
    pub fn map_pools(
        &self,
        rank: Rank,
        members: &Membership,
        layout: &Layout,
        pools: &PoolHandles,
    ) -> Result<()> {
        let context = &self.context;
        let mates = members.node_of(rank).iter().copied();
        let handles = mates
            .filter(|&mate| !members.is_remote(layout, rank, mate))
            .filter_map(|mate| Some((mate, pools.of_ranks[mate as usize].as_ref()?)));
        let mut addresses = pools.exported.clone();
        for (mate, handle) in handles {
            if shares_addresses(context, members) {
                context.device.import(handle)?;
            } else {
                let address = import(context, handle, &mut self.pool_imports.lock())?;
                Arc::make_mut(&mut addresses)[mate as usize] = address;
            }
        }
        *self.pools.lock() = addresses;
        Ok(())
    }

    pub fn unmap_pools(&self) {
        *self.pools.lock() = vec![0; self.peers.len()].into();
        for address in self.pool_imports.lock().drain(..) {
            self.context.device.close(address);
        }
    }

    /// Lets go of this rank's pool, which is freed if no other communicator holds it.
    pub fn release_pool(&self) {
        drop(self.own.pool.lock().take());
    }

    /// Undoes [`Self::release_pool`], and exports the pool if there is room for one.
    pub fn acquire_pool(
        &self,
        own: &Identity,
        members: &Membership,
        layout: &Layout,
    ) -> Result<Option<Handle>> {
        let place = pool_placement(own, members, layout);
        let mut pool = self.own.pool.lock();
        *pool = self.context.pool(place, layout.desk.is_some(), 0)?;
        export_pool(&self.context, layout, pool.as_deref())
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
        let arena = self.peers[receiver as usize].arena;
        let pool = self.pools.lock()[receiver as usize];
        match pool != 0 && layout.residence != layout.arena_residence() {
            true => pool + 8 * u64::from(sender) % POOL_UNIT,
            false => arena + arena::PEERS + PEER_BYTES * u64::from(sender) + arena::PROBE,
        }
    }

    /// Once all ranks have sent their probes, checks this rank's.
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
        Ok(())
    }

    /// Lists the peers and the mapped pools in the arena, where kernels look them up. Returns the
    /// same for lanes on the host.
    pub fn publish_pools(&self, rank: Rank, layout: &Layout) -> Result<Arc<PoolTable>> {
        let addresses = self.pools.lock().clone();
        let own_address = addresses[rank as usize];
        let mut table = PoolTable { addresses, slabs: 0, claims: 0 };
        if own_address != 0
            && let Some(pool) = &*self.own.pool.lock()
        {
            table.slabs = pool.units() / layout.slab_units();
            table.claims = pool.claims();
        }
        let device = &self.context.device;
        if !device.info().one_address_space {
            let mut words = vec![own_address, table.slabs.into()];
            words.resize((arena::PEERS - arena::POOL) as usize / 8, 0);
            for (peer, &pool) in self.peers.iter().zip(&*table.addresses) {
                words.extend([peer.arena, pool, peer.status, 0]);
            }
            let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
            device.write(self.own.arena.address() + arena::POOL, &bytes)?;
        }
        Ok(Arc::new(table))
    }

    pub fn desk(&self) -> Address {
        self.own.desk.as_ref().map_or(0, Allocation::address)
    }

    pub fn arena_range(&self) -> Range<Address> {
        self.own.arena.range()
    }

    /// It is empty without a pool.
    pub fn pool_range(&self) -> Range<Address> {
        self.own.pool.lock().as_ref().map_or(0..0, |pool| pool.memory.range())
    }
}

impl Drop for Tenure {
    fn drop(&mut self) {
        for &address in self.imports.iter().chain(&*self.pool_imports.get_mut()) {
            self.context.device.close(address);
        }
    }
}

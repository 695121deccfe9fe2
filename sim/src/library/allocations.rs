//! What a vendor library allocates for a communicator, and when.

use ringwright_engine::memory::Reservation;
use ringwright_engine::protocol::{DevComm, MemoryKind, PadSet, Work};
use ringwright_types::operation::Collective;
use ringwright_types::units::{KIB, MIB};
use ringwright_types::{Limit, Rank};

use super::profile::Profile;
use super::shape::{Local, Shape};
use super::variables::Scheme;
use crate::timing::gpu_of;

const PAGE: u64 = 2 * MIB;
/// Each end of a connection has one.
const CONTROL: u64 = 4096;
/// A communicator's listening and bootstrap sockets. The number is an estimate.
const SOCKETS: u64 = 6;

/// What a key is for; the rest of the key is an order, a peer and a direction.
#[derive(Clone, Copy)]
enum Kind {
    Single,
    Collective,
    Transfer,
}

pub struct Reservations<'a> {
    profile: &'a Profile,
    shape: &'a Shape,
    comm: &'a DevComm,
    rank: Rank,
    has_gpudirect: bool,
    pub list: Vec<Reservation>,
}

impl<'a> Reservations<'a> {
    pub fn new(profile: &'a Profile, shape: &'a Shape, comm: &'a DevComm) -> Self {
        let has_gpudirect = profile.network.has_gpudirect(gpu_of(comm, comm.rank));
        Self { profile, shape, comm, rank: comm.rank, has_gpudirect, list: Vec::new() }
    }

    fn has_cumem(&self) -> bool {
        let release = self.profile.release;
        match self.profile.variables.cumem {
            Some(is_on) if release.name.starts_with("nccl") => is_on,
            _ => release.cumem,
        }
    }

    fn single(
        &mut self,
        number: u64,
        purpose: &'static str,
        kind: MemoryKind,
        block_bytes: u64,
        blocks: u32,
    ) {
        self.list.push(Reservation {
            key: Some(number << 2 | Kind::Single as u64),
            is_shared: self.profile.variables.shares_resources,
            purpose,
            kind,
            block_bytes,
            blocks: blocks.into(),
            claim: None,
        });
    }

    /// A block that is taken anew each time.
    fn another(&mut self, purpose: &'static str, block_bytes: u64) {
        let kind = MemoryKind::Device;
        self.list.push(Reservation {
            key: None,
            is_shared: false,
            purpose,
            kind,
            block_bytes,
            blocks: 1,
            claim: None,
        });
    }

    /// Has each block of the latest reservation take some of a limit too.
    fn claiming(&mut self, limit: Limit, amount: u64) {
        if let Some(latest) = self.list.last_mut() {
            latest.claim = Some((limit, amount));
        }
    }

    /// Has the communicator hold the latest reservation itself, even where children share.
    fn keeping_own(&mut self) {
        if let Some(latest) = self.list.last_mut() {
            latest.is_shared = false;
        }
    }

    /// A multicast object counts once for its node.
    fn claiming_multicast(&mut self) {
        if self.profile.release.needs_multicast_slots
            && self.shape.rings.position_of(0, self.rank)
                == self.shape.rings.positions_beside(self.rank).start
        {
            self.claiming(Limit::MulticastSlots, 1);
        }
    }

    pub fn at_creation(&mut self) {
        let shape = self.shape;
        let release = self.profile.release;
        self.single(7, "sockets", MemoryKind::Host, 0, 1);
        self.claiming(Limit::Descriptors, SOCKETS + 2 * u64::from(shape.per_node - 1));
        if self.has_cumem() {
            // Of a channel's three blocks, children share only that of its peers' connections.
            let channels = shape.channels.max(shape.p2p_channels);
            self.single(9, "channel metadata", MemoryKind::Device, PAGE, channels);
            self.single(0, "channel metadata", MemoryKind::Device, PAGE, 2 * channels);
            self.keeping_own();
            self.single(
                1,
                "communicator metadata",
                MemoryKind::Device,
                PAGE,
                release.communicator_blocks,
            );
            self.keeping_own();
            if shape.nvls_channels > 0 {
                self.single(2, "NVLS metadata", MemoryKind::Device, PAGE, shape.channels);
                self.single(
                    8,
                    "NVLS credits",
                    MemoryKind::Device,
                    PAGE,
                    release.lazy_connect.into(),
                );
                self.claiming_multicast();
            }
        }
        let is_lazy = release.lazy_connect
            && self.has_cumem()
            && self.profile.variables.runtime_connect != Some(false);
        // oneCCL keeps nothing of this kind.
        if !is_lazy && release.has_tree {
            for &scheme in Scheme::ALL.iter() {
                self.connect(scheme);
            }
            self.network_pool(true);
        }
    }

    pub fn before(&mut self, work: &Work, is_captured: bool) {
        let shape = self.shape;
        let execution_plan = &work.execution_plan;
        let release = self.profile.release;
        let operation = execution_plan.operation;
        if is_captured && release.has_old_work_queue && self.has_cumem() {
            self.another("captured launches", PAGE);
        }
        if release.retains_scratch
            && shape.nodes > 1
            && operation.collective == Collective::ReduceScatter
        {
            self.another("reduce-scatter scratch", operation.size(shape.ranks));
        }
        if !self.profile.release.has_tree {
            return self.single(
                3,
                "scratch",
                MemoryKind::Device,
                self.profile.release.scratch,
                u32::from(shape.nodes > 1 && self.profile.release.scratch > 0),
            );
        }
        if let Ok(scheme) = execution_plan.algorithm.parse() {
            return self.connect(scheme);
        }
        let is_root = self.rank == operation.root;
        let (is_send, incoming) = match (execution_plan.pad_set, operation.collective) {
            (PadSet::Send, _) => return self.connect_peer(work.partner, true),
            (PadSet::Receive, _) => return self.connect_peer(work.partner, false),
            (_, Collective::AllToAll) => (true, true),
            (_, Collective::Gather | Collective::Scatter) if !is_root => {
                return self
                    .connect_peer(operation.root, operation.collective == Collective::Gather);
            }
            (_, collective) => {
                (collective == Collective::Scatter, collective == Collective::Gather)
            }
        };
        // Peers across the network share pools, so one of them stands for all.
        let local = shape.rings.positions_beside(self.rank);
        for position in local.start..local.end + u32::from(shape.nodes > 1) {
            let peer = shape.rings.rank_at(0, position);
            for way in [(is_send, true), (incoming, false)].into_iter().filter(|way| way.0) {
                self.connect_peer(peer, way.1);
            }
        }
    }

    fn is_remote(&self, peer: Rank) -> bool {
        let node = |rank: Rank| self.comm.comm_topology.locations[rank as usize].node;
        node(peer) != node(self.rank)
    }

    /// It is the same in every communicator, so that they can share the connection.
    fn peer_key(&self, peer: Rank, is_send: bool) -> u64 {
        let world_rank = self.comm.comm_topology.world_ranks[peer as usize];
        u64::from(world_rank) << 1 | u64::from(is_send)
    }

    fn connect(&mut self, scheme: Scheme) {
        let shape = self.shape;
        let rank = self.rank;
        let release = self.profile.release;
        let share =
            |variant: u32, variants: u32| (shape.channels + variants - 1 - variant) / variants;
        match scheme {
            _ if shape.ranks == 1 => {}
            // A tree reuses the ring's connections to the same peer on the same channel.
            Scheme::Ring | Scheme::Tree => {
                for tree in 0..shape.rings.trees() {
                    let channels = share(tree, shape.rings.trees());
                    let position = shape.rings.position_of(tree, rank);
                    let tree_node = shape.rings.tree_node(tree, rank);
                    if scheme == Scheme::Ring {
                        self.connection(
                            "ring connections",
                            tree,
                            shape.rings.rank_at(tree, position + 1),
                            true,
                            channels,
                        );
                        self.connection(
                            "ring connections",
                            tree,
                            shape.rings.rank_at(tree, position + shape.ranks - 1),
                            false,
                            channels,
                        );
                        continue;
                    }
                    for peer in tree_node
                        .children
                        .into_iter()
                        .flatten()
                        .chain(tree_node.parent.map(|parent| parent.0))
                    {
                        for is_send in [true, false] {
                            self.connection("tree connections", tree, peer, is_send, channels)
                        }
                    }
                }
            }
            _ if scheme.reduces_in_nvswitch(shape) => {
                let channels = if release.nvls_by_collective_channels {
                    shape.channels
                } else {
                    shape.nvls_channels
                };
                let bytes = u64::from(channels * 2 * shape.per_node) * release.nvls_slot;
                self.single(
                    4,
                    "NVLS buffers",
                    MemoryKind::Device,
                    bytes.next_multiple_of(release.nvls_rounding),
                    1,
                );
                self.claiming_multicast();
            }
            Scheme::Pat if release.has_pat && shape.per_node == 1 => {
                for (level, tree) in (0..=(shape.ranks - 1).ilog2())
                    .flat_map(|level| (0..shape.rings.trees()).map(move |tree| (level, tree)))
                {
                    for (peer, is_send) in
                        [(rank + (1 << level), true), (rank + shape.ranks - (1 << level), false)]
                    {
                        self.connection(
                            "PAT connections",
                            tree,
                            peer % shape.ranks,
                            is_send,
                            share(tree, shape.rings.trees()),
                        );
                    }
                }
            }
            _ => {}
        }
    }

    fn connect_peer(&mut self, peer: Rank, is_send: bool) {
        if self.is_remote(peer) {
            self.network_pool(is_send);
        } else if peer != self.rank {
            let key = self.peer_key(peer, is_send) << 2 | Kind::Transfer as u64;
            self.buffers(key, "send/recv connections", peer, is_send, self.shape.peer_channels[0]);
        }
    }

    fn connection(
        &mut self,
        purpose: &'static str,
        tree: u32,
        peer: Rank,
        is_send: bool,
        channels: u32,
    ) {
        let key =
            (u64::from(tree) << 32 | self.peer_key(peer, is_send)) << 2 | Kind::Collective as u64;
        self.buffers(key, purpose, peer, is_send, channels);
    }

    /// This rank's end of a connection on each of `channels`.
    fn buffers(
        &mut self,
        key: u64,
        purpose: &'static str,
        peer: Rank,
        is_send: bool,
        channels: u32,
    ) {
        let release = self.profile.release;
        let simple = self.profile.buffer_bytes();
        let flagged = release.ll_bytes + release.ll128_bytes;
        let all = release.ll_bytes + release.ll128_bytes + simple;
        let device = |bytes: u64| (MemoryKind::Device, bytes.next_multiple_of(PAGE));
        let reads = self.shape.gpu.architecture == "sm80" && self.shape.local == Local::Nvlink;
        let (kind, block_bytes) = match (self.is_remote(peer), is_send) {
            (true, _) if !self.has_gpudirect => (MemoryKind::Host, all + 2 * CONTROL),
            (true, true) => device(release.ll128_bytes + simple),
            (true, false) => device(all),
            (false, _) if self.shape.local == Local::Shm => {
                (MemoryKind::Host, CONTROL + if is_send { 0 } else { all })
            }
            (false, true) => device(CONTROL + if reads { simple } else { 0 }),
            (false, false) => device(CONTROL + if reads { flagged } else { all }),
        };
        let in_files = !(release.has_host_cumem && self.has_cumem());
        let limit = if self.is_remote(peer) {
            Some(registration(kind))
        } else {
            (kind == MemoryKind::Host && in_files).then_some(Limit::SharedMemory)
        };
        let key = Some(key);
        let claim = limit.map(|limit| (limit, block_bytes));
        self.list.push(Reservation {
            key,
            is_shared: self.profile.variables.shares_resources,
            purpose,
            kind,
            block_bytes,
            blocks: channels.into(),
            claim,
        });
    }

    fn network_pool(&mut self, is_send: bool) {
        let shape = self.shape;
        let all_nvlink = match shape.local {
            Local::SameGpu => shape.ranks > 1 || self.profile.release.large_pool_when_alone,
            local => local == Local::Nvlink && shape.nodes == 1,
        };
        let chunk =
            (if all_nvlink { 512 * KIB } else { 128 * KIB }).min(self.profile.buffer_bytes() / 8);
        let on_host = shape.nodes > 1 && !self.has_gpudirect;
        let (number, purpose) =
            if is_send { (5, "network send pool") } else { (6, "network receive pool") };
        let kind = if on_host { MemoryKind::Host } else { MemoryKind::Device };
        let bytes = u64::from(shape.p2p_channels) * 16 * chunk;
        self.single(number, purpose, kind, bytes, 1);
        if shape.nodes > 1 {
            self.claiming(registration(kind), bytes);
        }
    }
}

/// What memory takes when it is registered with a NIC.
fn registration(kind: MemoryKind) -> Limit {
    if kind == MemoryKind::Host { Limit::LockedMemory } else { Limit::Bar1 }
}

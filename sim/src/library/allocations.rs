//! What a vendor library allocates for a communicator, and when.

use ringwright_engine::memory::Reservation;
use ringwright_engine::protocol::{DevComm, MemoryKind, PadSet, Work};
use ringwright_types::operation::Collective;
use ringwright_types::units::{KIB, MIB};
use ringwright_types::{Limit, Rank};

use super::Profile;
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

pub struct Wants<'a> {
    profile: &'a Profile,
    shape: &'a Shape<'a>,
    rank: Rank,
    has_gpudirect: bool,
    pub list: Vec<Reservation>,
}

impl<'a> Wants<'a> {
    pub fn new(profile: &'a Profile, shape: &'a Shape<'a>, seat: &DevComm) -> Self {
        let has_gpudirect = profile.fabric.has_gpudirect(gpu_of(seat, seat.rank));
        Self { profile, shape, rank: seat.rank, has_gpudirect, list: Vec::new() }
    }

    fn has_cumem(&self) -> bool {
        self.profile
            .variables
            .cumem
            .filter(|_| self.profile.release.name.starts_with("nccl"))
            .unwrap_or(self.profile.release.cumem)
    }

    fn single(
        &mut self,
        number: u64,
        purpose: &'static str,
        residence: MemoryKind,
        block_bytes: u64,
        blocks: u32,
    ) {
        self.list.push(Reservation {
            key: Some(number << 2 | Kind::Single as u64),
            purpose,
            kind: residence,
            block_bytes,
            blocks: blocks.into(),
            claim: None,
        });
    }

    /// A block that is taken anew each time.
    fn another(&mut self, purpose: &'static str, block_bytes: u64) {
        let residence = MemoryKind::Device;
        self.list.push(Reservation {
            key: None,
            purpose,
            kind: residence,
            block_bytes,
            blocks: 1,
            claim: None,
        });
    }

    /// Has each block of the latest reservation take some of a limit too.
    fn claiming(&mut self, limit: Limit, amount: u64) {
        self.list.last_mut().into_iter().for_each(|latest| latest.claim = Some((limit, amount)));
    }

    /// A multicast object counts once for its node.
    fn claiming_multicast(&mut self) {
        if self.profile.release.needs_multicast_slots
            && self.rank.is_multiple_of(self.shape.per_node)
        {
            self.claiming(Limit::MulticastSlots, 1);
        }
    }

    pub fn at_creation(&mut self) {
        let (shape, release) = (self.shape, self.profile.release);
        self.single(7, "sockets", MemoryKind::Host, 0, 1);
        self.claiming(Limit::Descriptors, SOCKETS + 2 * u64::from(shape.per_node - 1));
        if self.has_cumem() {
            self.single(
                0,
                "channel metadata",
                MemoryKind::Device,
                PAGE,
                3 * shape.channels.max(shape.p2p_channels),
            );
            self.single(
                1,
                "communicator metadata",
                MemoryKind::Device,
                PAGE,
                release.communicator_blocks,
            );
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
            Scheme::ALL.iter().for_each(|&scheme| self.connect(scheme));
            self.network_pool(true);
        }
    }

    pub fn before(&mut self, job: &Work, is_captured: bool) {
        let (shape, routine, release) = (self.shape, &job.execution_plan, self.profile.release);
        let operation = routine.operation;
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
        if let Ok(scheme) = routine.algorithm.parse() {
            return self.connect(scheme);
        }
        let is_root = self.rank == operation.root;
        let (outgoing, incoming) = match (routine.pad_set, operation.collective) {
            (PadSet::Send, _) => return self.connect_peer(job.partner, true),
            (PadSet::Receive, _) => return self.connect_peer(job.partner, false),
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
        let first = self.rank / shape.per_node * shape.per_node;
        for peer in (first..first + shape.per_node)
            .chain((shape.nodes > 1).then_some((first + shape.per_node) % shape.ranks))
        {
            [(outgoing, true), (incoming, false)]
                .into_iter()
                .filter(|way| way.0)
                .for_each(|way| self.connect_peer(peer, way.1));
        }
    }

    fn is_remote(&self, peer: Rank) -> bool {
        peer / self.shape.per_node != self.rank / self.shape.per_node
    }

    fn connect(&mut self, scheme: Scheme) {
        let (shape, rank, release) = (self.shape, self.rank, self.profile.release);
        let share =
            |variant: u32, variants: u32| (shape.channels + variants - 1 - variant) / variants;
        match scheme {
            _ if shape.ranks == 1 => {}
            // A tree reuses the ring's connections to the same peer on the same channel.
            Scheme::Ring | Scheme::Tree => {
                for tree in 0..shape.trees() {
                    let (channels, position, family) = (
                        share(tree, shape.trees()),
                        shape.position_of(tree, rank),
                        shape.family(tree, rank),
                    );
                    if scheme == Scheme::Ring {
                        self.connection(
                            "ring connections",
                            tree,
                            shape.rank_at(tree, position + 1),
                            true,
                            channels,
                        );
                        self.connection(
                            "ring connections",
                            tree,
                            shape.rank_at(tree, position + shape.ranks - 1),
                            false,
                            channels,
                        );
                        continue;
                    }
                    for peer in family
                        .children
                        .into_iter()
                        .flatten()
                        .chain(family.parent.map(|parent| parent.0))
                    {
                        [true, false].into_iter().for_each(|outgoing| {
                            self.connection("tree connections", tree, peer, outgoing, channels)
                        });
                    }
                }
            }
            Scheme::Nvls | Scheme::NvlsTree if shape.nvls_channels > 0 => {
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
                    .flat_map(|level| (0..shape.trees()).map(move |tree| (level, tree)))
                {
                    for (peer, outgoing) in
                        [(rank + (1 << level), true), (rank + shape.ranks - (1 << level), false)]
                    {
                        self.connection(
                            "PAT connections",
                            tree,
                            peer % shape.ranks,
                            outgoing,
                            share(tree, shape.trees()),
                        );
                    }
                }
            }
            _ => {}
        }
    }

    fn connect_peer(&mut self, peer: Rank, outgoing: bool) {
        if self.is_remote(peer) {
            self.network_pool(outgoing);
        } else if peer != self.rank {
            let key = (u64::from(peer) << 1 | u64::from(outgoing)) << 2 | Kind::Transfer as u64;
            self.buffers(key, "send/recv connections", peer, outgoing, self.shape.peer_channels[0]);
        }
    }

    fn connection(
        &mut self,
        purpose: &'static str,
        tree: u32,
        peer: Rank,
        outgoing: bool,
        channels: u32,
    ) {
        let key = (u64::from(tree) << 32 | u64::from(peer) << 1 | u64::from(outgoing)) << 2
            | Kind::Collective as u64;
        self.buffers(key, purpose, peer, outgoing, channels);
    }

    /// This rank's end of a connection on each of `channels`.
    fn buffers(
        &mut self,
        key: u64,
        purpose: &'static str,
        peer: Rank,
        outgoing: bool,
        channels: u32,
    ) {
        let (release, simple) = (self.profile.release, self.profile.buffer_bytes());
        let (flagged, all) = (
            release.ll_bytes + release.ll128_bytes,
            release.ll_bytes + release.ll128_bytes + simple,
        );
        let device = |bytes: u64| (MemoryKind::Device, bytes.next_multiple_of(PAGE));
        let reads = self.shape.gpu.architecture == "sm80" && self.shape.local == Local::Nvlink;
        let (residence, block_bytes) = match (self.is_remote(peer), outgoing) {
            (true, _) if !self.has_gpudirect => (MemoryKind::Host, all + 2 * CONTROL),
            (true, true) => device(release.ll128_bytes + simple),
            (true, false) => device(all),
            (false, _) if self.shape.local == Local::Shm => {
                (MemoryKind::Host, CONTROL + if outgoing { 0 } else { all })
            }
            (false, true) => device(CONTROL + if reads { simple } else { 0 }),
            (false, false) => device(CONTROL + if reads { flagged } else { all }),
        };
        let in_files = !(release.has_host_cumem && self.has_cumem());
        let limit = match self.is_remote(peer) {
            true => Some(registration(residence)),
            false => (residence == MemoryKind::Host && in_files).then_some(Limit::SharedMemory),
        };
        let (key, claim) = (Some(key), limit.map(|limit| (limit, block_bytes)));
        self.list.push(Reservation {
            key,
            purpose,
            kind: residence,
            block_bytes,
            blocks: channels.into(),
            claim,
        });
    }

    fn network_pool(&mut self, outgoing: bool) {
        let shape = self.shape;
        let all_nvlink = match shape.local {
            Local::SameGpu => shape.ranks > 1 || self.profile.release.large_pool_when_alone,
            local => local == Local::Nvlink && shape.nodes == 1,
        };
        let chunk =
            (if all_nvlink { 512 * KIB } else { 128 * KIB }).min(self.profile.buffer_bytes() / 8);
        let on_host = shape.nodes > 1 && !self.has_gpudirect;
        let (number, purpose) =
            if outgoing { (5, "network send pool") } else { (6, "network receive pool") };
        let residence = if on_host { MemoryKind::Host } else { MemoryKind::Device };
        let bytes = u64::from(shape.p2p_channels) * 16 * chunk;
        self.single(number, purpose, residence, bytes, 1);
        if shape.nodes > 1 {
            self.claiming(registration(residence), bytes);
        }
    }
}

/// What memory takes when it is registered with a NIC.
fn registration(residence: MemoryKind) -> Limit {
    if residence == MemoryKind::Host { Limit::LockedMemory } else { Limit::Bar1 }
}

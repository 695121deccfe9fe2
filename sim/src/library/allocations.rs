//! What a vendor library allocates for a communicator, and when.

use ringwright_engine::Rank;
use ringwright_engine::arena::Mailboxes;
use ringwright_engine::device::Residence;
use ringwright_engine::launch::Job;
use ringwright_engine::operation::Collective;
use ringwright_engine::policy::Reservation;
use ringwright_engine::units::{KIB, MIB};

use super::Profile;
use super::shape::{Local, Shape};
use super::variables::Scheme;

const PAGE: u64 = 2 * MIB;
/// Each end of a connection has one.
const CONTROL: u64 = 4096;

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
    pub list: Vec<Reservation>,
}

impl<'a> Wants<'a> {
    pub fn new(profile: &'a Profile, shape: &'a Shape<'a>, rank: Rank) -> Self {
        Self { profile, shape, rank, list: Vec::new() }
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
        residence: Residence,
        block_bytes: u64,
        blocks: u32,
    ) {
        self.list.push(Reservation {
            key: number << 2 | Kind::Single as u64,
            purpose,
            residence,
            block_bytes,
            blocks: blocks.into(),
        });
    }

    pub fn at_creation(&mut self) {
        let (shape, release) = (self.shape, self.profile.release);
        if self.has_cumem() {
            self.single(
                0,
                "channel metadata",
                Residence::Device,
                PAGE,
                3 * shape.channels.max(shape.p2p_channels),
            );
            self.single(
                1,
                "communicator metadata",
                Residence::Device,
                PAGE,
                release.communicator_blocks,
            );
            if shape.nvls_channels > 0 {
                self.single(
                    2,
                    "NVLS metadata",
                    Residence::Device,
                    PAGE,
                    shape.channels + u32::from(release.lazy_connect),
                );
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

    pub fn before(&mut self, job: &Job) {
        let (shape, routine) = (self.shape, &job.routine);
        let operation = routine.operation;
        if !self.profile.release.has_tree {
            return self.single(
                3,
                "scratch",
                Residence::Device,
                self.profile.release.scratch,
                u32::from(shape.nodes > 1 && self.profile.release.scratch > 0),
            );
        }
        if let Ok(scheme) = routine.algorithm.parse() {
            return self.connect(scheme);
        }
        let is_root = self.rank == operation.root;
        let (outgoing, incoming) = match (routine.mailboxes, operation.collective) {
            (Mailboxes::Send, _) => return self.connect_peer(job.partner, true),
            (Mailboxes::Receive, _) => return self.connect_peer(job.partner, false),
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
                    Residence::Device,
                    bytes.next_multiple_of(release.nvls_rounding),
                    1,
                );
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
        let device = |bytes: u64| (Residence::Device, bytes.next_multiple_of(PAGE));
        let reads = self.shape.gpu.architecture == "sm80" && self.shape.local == Local::Nvlink;
        let (residence, block_bytes) = match (self.is_remote(peer), outgoing) {
            (true, _) if !self.profile.fabric.cluster.network.kind.gpudirect => {
                (Residence::Host, all + 2 * CONTROL)
            }
            (true, true) => device(release.ll128_bytes + simple),
            (true, false) => device(all),
            (false, _) if self.shape.local == Local::Shm => {
                (Residence::Host, CONTROL + if outgoing { 0 } else { all })
            }
            (false, true) => device(CONTROL + if reads { simple } else { 0 }),
            (false, false) => device(CONTROL + if reads { flagged } else { all }),
        };
        self.list.push(Reservation {
            key,
            purpose,
            residence,
            block_bytes,
            blocks: channels.into(),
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
        let on_host = shape.nodes > 1 && !self.profile.fabric.cluster.network.kind.gpudirect;
        let (number, purpose) =
            if outgoing { (5, "network send pool") } else { (6, "network receive pool") };
        self.single(
            number,
            purpose,
            if on_host { Residence::Host } else { Residence::Device },
            u64::from(shape.p2p_channels) * 16 * chunk,
            1,
        );
    }
}

//! What all ranks know of each other. One copy serves every rank of a process.

use std::borrow::Cow;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::loans::MAX_LENDING_RANKS;
use super::{Identity, Options};
use crate::algorithms::Algorithm;
use crate::arena::Layout;
use crate::config::Transport;
use crate::desk::Desk;
use crate::device::Steps;
use crate::topology::{Links, Location, Topology};
use crate::{Rank, Result, require};

/// More workers than this would only wait for the network.
const SENDING_WORKERS: u32 = 16;

/// The settings on which ranks must agree, because plans depend on them.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Settings {
    pub transport: Transport,
    pub algorithm: Option<Algorithm>,
    pub max_channels: Option<u32>,
}

/// How a rank introduces itself.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Card {
    address: Vec<u8>,
    world_rank: Rank,
    location: Location,
    links: Links,
    channels: u32,
    resident_channels: Option<u32>,
    queues: (u32, Cow<'static, str>),
    steps: Steps,
    peer_access: bool,
    settings: Settings,
    options: Options,
}

impl Card {
    pub fn of(Identity { context, rendezvous, world_rank, options, .. }: &Identity) -> Self {
        let (info, config) = (context.device.info(), &context.config);
        Self {
            address: rendezvous
                .courier
                .as_ref()
                .map(|courier| courier.address())
                .unwrap_or_default(),
            world_rank: *world_rank,
            location: context.location,
            links: info.links,
            channels: info.channels,
            resident_channels: info.resident_channels,
            queues: (info.queues.0, info.queues.1.into()),
            steps: info.steps,
            peer_access: info.peer_access,
            settings: Settings {
                transport: config.transport,
                algorithm: config.algorithm,
                max_channels: config.max_channels,
            },
            options: *options,
        }
    }
}

/// Capabilities are those of the weakest member.
#[derive(Clone, Debug)]
pub struct Membership {
    pub topology: Topology,
    pub locations: Vec<Location>,
    /// Each member's rank in the job.
    pub world_ranks: Vec<Rank>,
    /// How each member's process is reached, if they have met through a courier.
    pub addresses: Vec<Vec<u8>>,
    steps: Steps,
    /// Whether a device runs ranks of several processes, one process at a time.
    pub takes_turns: bool,
    of_nodes: FxHashMap<u64, Vec<Rank>>,
    /// The first rank that gave up on the set-up.
    pub(super) deserter: OnceLock<Rank>,
    pub channels: u32,
    pub resident_channels: Option<u32>,
    pub peer_access: bool,
    pub settings: Settings,
    pub options: Options,
}

impl Membership {
    pub fn new(cards: &[Card]) -> Result<Self> {
        let settings = cards[0].settings;
        for (rank, card) in cards.iter().enumerate() {
            let theirs = card.settings;
            require!(theirs == settings, "rank 0 has {settings:?}, but rank {rank} has {theirs:?}");
        }
        let least = |of: fn(&Card) -> u32| cards.iter().map(of).min().unwrap_or(0);
        let locations: Vec<Location> = cards.iter().map(|card| card.location).collect();
        let links = cards.iter().map(|card| card.links).fold(cards[0].links, Links::slower_of);
        let topology = Topology::new(&locations, links);
        let (sharing, queues, remedy) =
            (topology.ranks_per_device, least(|c| c.queues.0), &cards[0].queues.1);
        require!(
            sharing <= queues || !topology.one_process,
            "{sharing} ranks share a device that runs {queues} streams at once; {remedy}"
        );
        let mut of_nodes = FxHashMap::<u64, Vec<Rank>>::default();
        (0..)
            .zip(&locations)
            .for_each(|(rank, at)| of_nodes.entry(at.node).or_default().push(rank));
        let (steps, mut owners) = (cards[0].steps, FxHashMap::default());
        require!(
            cards.iter().all(|card| card.steps == steps),
            "the ranks have different kinds of device"
        );
        let is_second =
            |at: &Location| *owners.entry((at.node, at.device)).or_insert(at.process) != at.process;
        let options =
            cards.iter().map(|card| card.options).fold(cards[0].options, Options::stricter_of);
        let takes_turns =
            steps != Steps::Never && options.is_time_sliced && locations.iter().any(is_second);
        Ok(Self {
            topology,
            locations,
            world_ranks: cards.iter().map(|card| card.world_rank).collect(),
            addresses: cards
                .iter()
                .map(|card| card.address.clone())
                .filter(|address| !address.is_empty())
                .collect(),
            steps,
            takes_turns,
            of_nodes,
            deserter: OnceLock::new(),
            channels: least(|card| card.channels),
            resident_channels: cards.iter().filter_map(|card| card.resident_channels).min(),
            peer_access: cards.iter().all(|card| card.peer_access),
            settings,
            options,
        })
    }

    pub(super) fn spans_machines(&self) -> bool {
        self.topology.nodes > 1 && !self.addresses.is_empty()
    }

    /// Whether pools must be in host memory, where the network writes.
    pub(super) fn needs_host_pools(&self) -> bool {
        self.steps != Steps::Never && self.spans_machines()
    }

    /// Whether the settings let pools be in the devices' memory.
    pub(super) fn allows_device_pools(&self) -> bool {
        matches!(self.settings.transport, Transport::Auto | Transport::Staged)
            && self.options.allows_peer_access
            && !self.needs_host_pools()
    }

    /// Whether registered buffers may go direct between processes.
    pub(crate) fn may_lend(&self, layout: &Layout) -> bool {
        let Topology { ranks, nodes, one_process, .. } = self.topology;
        let is_few_processes = !one_process && nodes == 1 && ranks <= MAX_LENDING_RANKS;
        is_few_processes && self.steps == Steps::WhenNeeded && self.may_expose(layout)
    }

    pub(super) fn desk(&self, over_network: bool) -> Option<Desk> {
        let (sends, yields) = (
            over_network || self.spans_machines(),
            self.takes_turns || self.steps == Steps::Always,
        );
        let on_device =
            |at: &Location| self.locations.iter().filter(|other| *other == at).count() as u32;
        let most = || match self.resident_channels.filter(|_| !sends && self.takes_turns) {
            // Workers leave a step together, so those of a process's ranks must all be resident.
            Some(resident) => {
                resident / 2 / self.locations.iter().map(on_device).max().unwrap_or(1)
            }
            None => self.channels.min(SENDING_WORKERS),
        };
        let is_stepped = self.topology.ranks > 1 && self.steps != Steps::Never && (sends || yields);
        is_stepped.then(|| Desk {
            workers: most().min(self.options.max_blocks).max(1),
            yields,
            sends,
        })
    }

    pub fn address_of(&self, rank: Rank) -> &[u8] {
        self.addresses.get(rank as usize).map_or(&[], Vec::as_slice)
    }

    /// Whether two ranks reach each other only through the network.
    pub fn is_remote(&self, layout: &Layout, rank: Rank, peer: Rank) -> bool {
        let node = |rank: Rank| self.locations[rank as usize].node;
        !self.addresses.is_empty()
            && rank != peer
            && (layout.over_network || node(rank) != node(peer))
    }

    /// The ranks of `rank`'s node, itself too.
    pub fn node_of(&self, rank: Rank) -> &[Rank] {
        &self.of_nodes[&self.locations[rank as usize].node]
    }

    /// The ranks with which `rank` exchanges probes: those of its node that are on another device
    /// or in another process. The node's first and last stand for those that share both.
    pub(super) fn probed_by(&self, rank: Rank) -> impl Iterator<Item = Rank> {
        let (location, mates) = (|rank: Rank| self.locations[rank as usize], self.node_of(rank));
        let is_end = |rank: Rank| [mates.first(), mates.last()].contains(&Some(&rank));
        let is_tried =
            move |peer: Rank| location(peer) != location(rank) || is_end(peer) && is_end(rank);
        mates.iter().copied().filter(move |&peer| peer != rank && is_tried(peer))
    }
}

//! How a library sizes a communicator and picks an algorithm, and Ringwright's own way.

use std::sync::{Arc, OnceLock};

use crate::Rank;
use crate::algorithms::point_to_point::{self, Role};
use crate::algorithms::{Algorithm, Request, Resources};
use crate::arena::{Layout, MAILBOX_BYTES, MAX_CHANNELS, Mailboxes, POOL_UNIT};
use crate::arithmetic::Reduction;
use crate::communicator::Membership;
use crate::config::Transport;
use crate::device::Residence;
use crate::launch::{Job, Routine, Seat};
use crate::limit::Limit;
use crate::operation::{Collective, Operation};
use crate::plan::{Path, Plan};
use crate::units::{KIB, MIB};

/// One rank's call, to be planned.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub operation: Operation,
    /// Set for a send or a receive.
    pub role: Option<Role>,
    /// One that the program asks for in this call alone.
    pub algorithm: Option<Algorithm>,
    pub rank: Rank,
    pub members: &'a Arc<Membership>,
    pub layout: &'a Layout,
}

/// Every answer must depend only on what all ranks share.
pub trait Policy: Send + Sync {
    /// The arena after `retries` attempts have run out of memory, or `None` to give up.
    fn layout(&self, members: &Membership, retries: u32) -> Option<Layout>;

    fn routine(&self, call: &Call) -> Arc<Routine>;

    /// Whether links are tried with real bytes, and host memory is used if they fail. A library
    /// that does neither trusts the driver's word.
    fn probes(&self) -> bool {
        true
    }

    /// Whether arenas and the pool are this library's memory. One that allocates by rules of its
    /// own gets them for nothing, and states its [`Self::reservations`].
    fn pays_for_arenas(&self) -> bool {
        true
    }

    /// What a rank must hold from this moment on.
    fn reservations(&self, _seat: &Seat, _moment: Moment) -> Vec<Reservation> {
        Vec::new()
    }
}

#[derive(Clone, Copy)]
pub enum Moment<'a> {
    Joined,
    Launch { job: &'a Job, is_captured: bool },
}

/// Like blocks that a communicator takes and keeps.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    /// A reservation whose key the communicator has seen is skipped.
    pub key: Option<u64>,
    pub purpose: &'static str,
    pub residence: Residence,
    pub block_bytes: u64,
    pub blocks: u64,
    /// How much of a limited resource each block also takes.
    pub claim: Option<(Limit, u64)>,
}

pub struct Ringwright;

/// Packets are for communicators small enough that a block has a thread for each word and peer.
pub const MAX_PACKET_RANKS: u32 = 8;
/// The payload of one inbox.
pub const INBOX_BYTES: u64 = KIB;
/// Inboxes over all channels and senders; with a slab they keep an arena within 1 MiB.
const INBOXES: u32 = 96;
const MIN_SLAB: u64 = POOL_UNIT / 16;
/// Mailboxes that an arena may have before it gets fewer channels, down to `FEW_CHANNELS`.
const MAILBOXES: u32 = 16_384;
const FEW_CHANNELS: u32 = 16;
/// With the largest slabs, they fill the default pool.
const STEPPED_CHANNELS: u32 = 33;
/// The most sends and receives in one launch.
pub const MAX_TRANSFERS: u32 = 16;

impl Policy for Ringwright {
    fn layout(&self, members: &Membership, retries: u32) -> Option<Layout> {
        let (topology, ranks) = (&members.topology, members.topology.ranks);
        let share = members.resident_channels.map(|resident| resident / topology.ranks_per_device);
        // Ranks that share a device move their data with its multiprocessors alone.
        let wanted = share.filter(|_| topology.ranks_per_device > 1).unwrap_or(members.channels);
        // Steps share each move out, and gain most from much in flight.
        let (wanted, sharing) = if members.takes_turns {
            (STEPPED_CHANNELS, 1)
        } else {
            (wanted, topology.ranks_per_device)
        };
        let channels = wanted
            .min(members.settings.max_channels.unwrap_or(MAX_CHANNELS))
            .min(members.options.max_blocks)
            .min((MAILBOXES / ranks).max(FEW_CHANNELS))
            .clamp(2, MAX_CHANNELS);

        let small = ranks <= MAX_PACKET_RANKS;
        let pool_share = (64 * MIB / POOL_UNIT - 1) / u64::from(channels * sharing);
        let most_units = if small && !members.takes_turns { 2 } else { 8 };
        let slab_bytes = POOL_UNIT << pool_share.clamp(1, most_units).ilog2();
        if retries > 0 && slab_bytes >> (retries - 1) <= MIN_SLAB {
            return None;
        }
        let channels = (channels >> retries).max(2);
        let resources = Resources {
            channels,
            slab_bytes: slab_bytes >> retries,
            inbox_channels: if small {
                ((INBOXES / (ranks - 1).max(1)) >> retries).min(channels)
            } else {
                0
            },
            inbox_bytes: INBOX_BYTES,
        };
        let transfer_channels = channels.min(if ranks <= 16 { (256 / ranks).max(32) } else { 4 });
        Some(Layout {
            ranks,
            resources,
            transfer_channels,
            transfers: (share.unwrap_or(MAX_TRANSFERS).min(members.options.max_blocks))
                .clamp(2, MAX_TRANSFERS),
            mailbox_bytes: MAILBOX_BYTES,
            residence: Residence::Device,
            over_network: false,
            desk: None,
        })
    }

    fn routine(&self, call: &Call) -> Arc<Routine> {
        Arc::new(Self::select(call))
    }
}

impl Ringwright {
    fn select(call: &Call) -> Routine {
        let Call { operation, members, .. } = *call;
        let (ranks, has) = (members.topology.ranks, &call.layout.resources);
        if let Some(role) = call.role.or((ranks == 1).then_some(Role::Local)) {
            return call.transfer(role);
        }
        let algorithm = choose(call);
        let plan = |path| algorithm.plan(&call.request(path));
        let can_take = |path| algorithm.can_take(path, &operation, ranks, has);
        if can_take(Path::Packet) {
            call.routine(algorithm, plan(Path::Packet), None)
        } else if can_take(Path::Direct)
            && (members.may_go_direct(call.layout) || members.may_lend(call.layout))
        {
            // Each channel falls back by itself, so both plans must have the same ones.
            let (direct, mut request) = (plan(Path::Direct), call.request(Path::Staged));
            request.resources.channels = direct.channels;
            call.routine(algorithm, direct, Some(algorithm.plan(&request)))
        } else {
            let request = Request { fits_network: true, ..call.request(Path::Staged) };
            call.routine(algorithm, algorithm.plan(&request), None)
        }
    }
}

/// The cheapest algorithm. Neither the path nor the arena's size has a say in the order of
/// reduction: they only decide between one-shot and two-shot, which give the same bits.
fn choose(call: &Call) -> Algorithm {
    let (operation, topology) = (&call.operation, &call.members.topology);
    let applies = |algorithm: &Algorithm| algorithm.cost(operation, topology).is_some();
    if let Some(forced) = call.members.settings.algorithm.or(call.algorithm).filter(applies) {
        return forced;
    }
    let costs =
        Algorithm::ALL.iter().filter_map(|&each| Some((each.cost(operation, topology)?, each)));
    // A tie goes to the earlier algorithm, which has more paths to choose from.
    let cheaper = |best: (f64, Algorithm), next: (f64, Algorithm)| {
        if next.0 < 0.99 * best.0 { next } else { best }
    };
    let cheapest = costs.reduce(cheaper).expect("ring or pairwise always applies").1;
    let (one_shot, two_shot) = (Algorithm::OneShot, Algorithm::TwoShot);
    if ![one_shot, two_shot].contains(&cheapest) || !applies(&two_shot) {
        cheapest
    } else if one_shot.can_take(Path::Packet, operation, topology.ranks, &call.layout.resources) {
        one_shot
    } else if call.members.may_go_direct(call.layout) {
        two_shot
    } else if call.members.takes_turns && topology.ranks == 2 {
        // Each shot costs a change of process.
        one_shot
    } else {
        cheapest
    }
}

impl Membership {
    pub(crate) fn may_go_direct(&self, layout: &Layout) -> bool {
        self.topology.one_process && self.may_expose(layout)
    }

    /// Whether ranks of one process may address each other's buffers.
    pub(crate) fn may_expose(&self, layout: &Layout) -> bool {
        layout.residence == Residence::Device && self.settings.transport == Transport::Auto
    }
}

impl<'a> Call<'a> {
    pub fn request(&self, path: Path) -> Request<'a> {
        let (operation, topology) = (self.operation, &self.members.topology);
        let (rank, resources) = (self.rank, self.layout.resources);
        Request { operation, topology, rank, path, resources, fits_network: false }
    }

    pub fn routine(&self, algorithm: Algorithm, plan: Plan, fallback: Option<Plan>) -> Routine {
        let ranks = self.members.topology.ranks;
        debug_assert!(fallback.iter().all(|fallback| fallback.channels == plan.channels));
        Routine {
            operation: self.operation,
            algorithm: algorithm.name(),
            protocol: None,
            mailboxes: match self.role {
                Some(Role::Send) => Mailboxes::Send,
                Some(Role::Receive) => Mailboxes::Receive,
                _ => Mailboxes::Collective,
            },
            reduction: Reduction::new(&self.operation, ranks, algorithm.rounds_partial_sums()),
            plan,
            fallback,
            compiled: OnceLock::new(),
        }
    }

    /// A send or receive always starts as a direct plan, even if it is bound to fall back: the
    /// receiver then claims a slab only once its sender is there, and never holds one in vain.
    pub fn transfer(&self, role: Role) -> Routine {
        let operation = Operation { collective: Collective::SendRecv, ..self.operation };
        let resources =
            Resources { channels: self.layout.transfer_channels, ..self.layout.resources };
        let plan = |path| {
            point_to_point::plan(&Request { operation, resources, ..self.request(path) }, role)
        };
        let fallback = (role != Role::Local).then(|| plan(Path::Staged));
        self.routine(Algorithm::Pairwise, plan(Path::Direct), fallback)
    }
}

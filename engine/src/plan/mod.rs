//! The plan format: what one rank does for one operation. `docs/architecture.md` explains it.

mod builder;
mod cursor;
mod index;
mod tiling;

pub use builder::{Builder, Destination, Link, Slots, Source};
pub use cursor::{Actions, Cursor, Flag, Move, Place, Space};
pub use index::{Form, Index, Peers};
pub use tiling::{ALIGNMENT, Cut, Tiling};

use crate::{Rank, named_enum};

/// The most sources or destinations of one step.
pub const MAX_FAN: u32 = 128;
/// The largest set of ranks that one term names; the rest of the fan is for single links.
pub const MAX_TEAM: u32 = MAX_FAN - 8;
/// Messages that a sender may be ahead of its receiver, in every plan that a real device runs.
pub const WINDOW: u64 = 2;
/// Each [`WINDOW`] of slots has this many flags: filled and vacant, for both flows.
pub const FLAGS: u8 = 8;

named_enum! {
    /// How bytes get from one rank to another.
    Path, "path" {
        /// Written to the peer's inbox together with their flags, before any greeting.
        Packet = "packet",
        /// Straight between the callers' buffers.
        Direct = "direct",
        /// Through slots in the receiver's slab.
        Staged = "staged",
    }
}

/// One of two independent message sequences between an ordered pair of ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Contributions and partial results.
    Inward,
    /// Finished results.
    Outward,
}

impl Flow {
    /// The flag that says that a slot holds a message.
    pub const fn filled(self, slot: u64) -> u8 {
        self as u8 * 4 + (slot % WINDOW) as u8 + FLAGS * (slot / WINDOW) as u8
    }

    /// The flag that says that a slot may be written.
    pub const fn vacant(self, slot: u64) -> u8 {
        self.filled(slot) + WINDOW as u8
    }
}

/// What keeps a sender from overwriting a slot that is still in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// [`Plan::window`] slots in rotation, handed back by the receiver. This term's message is number
    /// `first + round` of the `per_tile` that the pair exchanges for each tile.
    Window { first: u32, per_tile: u32 },
    /// One slot, protected by the algorithm's other messages.
    Single,
}

/// The kinds of memory that a term can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// `at` is a part of each peer's input.
    Input,
    /// `at` is a part of each peer's output.
    Output,
    /// A message to or from each peer; `at` is its slot in the receiver's slab.
    Slot { flow: Flow, pace: Pace },
    /// A message to or from each peer, in the receiver's inbox.
    Inbox,
}

/// Operands of a step, one for each of `peers`.
///
/// A rank sends itself no message. In a reduction its own input stands in for a message from
/// itself, and its output for one to itself; a copy leaves that member out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub peers: Peers,
    pub storage: Storage,
    pub at: Index,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Folds all sources, in order, into all destinations. `span` parts from `part` are moved.
    Reduce {
        part: Index,
        span: Index,
        sources: Vec<Term>,
        destinations: Vec<Term>,
        completes: bool,
    },
    /// An independent copy for each member.
    Copy { part: Index, source: Term, destination: Term },
    /// Raises `flag` at each peer.
    Signal { peers: Peers, flag: u8 },
    /// Waits until each peer has raised `flag`, and lowers it.
    Wait { peers: Peers, flag: u8 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loop {
    pub rounds: u32,
    pub steps: Vec<Step>,
}

/// Loops that run for each of a channel's tiles. The next phase starts after the last tile.
pub type Phase = Vec<Loop>;

/// What one channel does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Program {
    /// The ranks to exchange signatures and addresses with, each named once. The rank itself may
    /// be among them and is skipped.
    pub greets: Vec<Peers>,
    pub phases: Vec<Phase>,
    /// Whether any message arrives in this rank's slab.
    pub needs_slab: bool,
}

impl Program {
    pub fn greeted(&self, rank: Rank, partner: Rank) -> impl Iterator<Item = Rank> {
        self.greets.iter().flat_map(move |set| set.at(0, partner)).filter(move |&peer| peer != rank)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub rank: Rank,
    pub path: Path,
    pub tiling: Tiling,
    /// Channel `c` runs program `c mod programs.len()`.
    pub programs: Vec<Program>,
    pub channels: u32,
    /// Consecutive channels that work on the same tiles, each on its own parts.
    pub channels_per_stripe: u32,
    /// A multiple of [`WINDOW`]. Only simulated libraries have more.
    pub window: u64,
}

impl Plan {
    pub fn program(&self, channel: u32) -> &Program {
        &self.programs[channel as usize % self.programs.len()]
    }

    pub fn stripes(&self) -> u32 {
        self.channels / self.channels_per_stripe
    }

    /// The number of tiles that `channel` handles.
    pub fn turns(&self, channel: u32) -> u64 {
        let stripe = channel / self.channels_per_stripe;
        self.tiling.tiles.saturating_sub(stripe.into()).div_ceil(self.stripes().into())
    }
}

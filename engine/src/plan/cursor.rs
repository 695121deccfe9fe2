//! Walks a channel's loops and spells each step out as waits, moves and signals.

use std::ops::Range;

use super::{Pace, Plan, Step, Storage, Term};
use crate::Rank;

/// One of the binary flags between this rank and `peer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flag {
    pub peer: Rank,
    pub flag: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    Input,
    Output,
    Slab,
    Inbox { sender: Rank },
}

/// The start of an operand, in the memory of `rank`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub rank: Rank,
    pub space: Space,
    pub offset: u64,
}

/// Sources folded into destinations; both are ranges of [`Actions::places`].
#[derive(Clone, Debug)]
pub struct Move {
    pub sources: Range<usize>,
    pub destinations: Range<usize>,
    pub bytes: u64,
    pub completes: bool,
}

/// One step: all waits, then all moves in any order, then all signals.
#[derive(Clone, Debug, Default)]
pub struct Actions {
    pub waits: Vec<Flag>,
    pub moves: Vec<Move>,
    pub places: Vec<Place>,
    pub signals: Vec<Flag>,
}

impl Actions {
    pub fn clear(&mut self) {
        self.waits.clear();
        self.moves.clear();
        self.places.clear();
        self.signals.clear();
    }

    #[inline]
    pub fn sources(&self, of: &Move) -> &[Place] {
        &self.places[of.sources.clone()]
    }

    #[inline]
    pub fn destinations(&self, of: &Move) -> &[Place] {
        &self.places[of.destinations.clone()]
    }

    /// Whether the step reads an inbox, which only the sender's greeting makes valid.
    pub fn reads_inbox(&self) -> bool {
        let mut sources = self.moves.iter().flat_map(|each| self.sources(each));
        sources.any(|place| matches!(place.space, Space::Inbox { .. }))
    }
}

/// A position in one channel of a plan.
#[derive(Clone, Debug, Default)]
pub struct Cursor {
    channel: u32,
    partner: Rank,
    turns: u64,
    phase: usize,
    turn: u64,
    body: usize,
    round: u32,
    step: usize,
}

impl Cursor {
    pub fn new(plan: &Plan, channel: u32, partner: Rank) -> Self {
        Self { channel, partner, turns: plan.turns(channel), ..Self::default() }
    }

    /// The tiles that the present phase has done, and that it has.
    pub fn tiles(&self) -> (u64, u64) {
        (self.turn, self.turns)
    }

    /// Replaces `actions` with the next step's. Returns false after the last step.
    pub fn next(&mut self, plan: &Plan, actions: &mut Actions) -> bool {
        actions.clear();
        let phases = &plan.program(self.channel).phases;
        let Some(phase) = phases.get(self.phase).filter(|_| self.turns > 0) else {
            return false;
        };
        let body = &phase[self.body];
        let stripe = u64::from(self.channel / plan.channels_per_stripe);
        let tile = stripe + self.turn * u64::from(plan.stripes());
        self.spell_out(plan, &body.steps[self.step], tile, actions);

        self.step += 1;
        if self.step == body.steps.len() {
            (self.step, self.round) = (0, self.round + 1);
        }
        if self.round == body.rounds {
            (self.round, self.body) = (0, self.body + 1);
        }
        if self.body == phase.len() {
            (self.body, self.turn) = (0, self.turn + 1);
        }
        if self.turn == self.turns {
            (self.turn, self.phase) = (0, self.phase + 1);
        }
        true
    }

    /// A step as it runs in the middle of a long message, where all slots are reused. Its moves are
    /// those of the last tile.
    pub fn steady(plan: &Plan, step: &Step, round: u32, partner: Rank, actions: &mut Actions) {
        actions.clear();
        let cursor =
            Self { partner, round, turn: plan.window, turns: 3 * plan.window, ..Self::default() };
        cursor.spell_out(plan, step, plan.tiling.tiles - 1, actions);
    }

    fn spell_out(&self, plan: &Plan, step: &Step, tile: u64, actions: &mut Actions) {
        let (round, partner) = (self.round, self.partner);
        let flags = |peers: &super::Peers, flag: u8| {
            let others = peers.at(round, partner).filter(|&peer| peer != plan.rank);
            others.map(move |peer| Flag { peer, flag })
        };
        match step {
            Step::Signal { peers, flag } => actions.signals.extend(flags(peers, *flag)),
            Step::Wait { peers, flag } => actions.waits.extend(flags(peers, *flag)),
            Step::Reduce { part, span, sources, destinations, completes } => {
                let part = part.at(round, 0, partner);
                let mut add = |terms: &[Term], incoming: bool, space: Space| {
                    let start = actions.places.len();
                    let own =
                        Place { rank: plan.rank, space, offset: plan.tiling.offset(part, tile) };
                    for term in terms {
                        for member in 0..term.peers.count {
                            let place = self.operand(plan, term, (member, tile), incoming, actions);
                            actions.places.push(place.unwrap_or(own));
                        }
                    }
                    start..actions.places.len()
                };
                let sources = add(sources, true, Space::Input);
                let destinations = add(destinations, false, Space::Output);
                let bytes = plan.tiling.length(part, span.at(round, 0, partner), tile);
                actions.moves.push(Move { sources, destinations, bytes, completes: *completes });
            }
            Step::Copy { part, source, destination } => {
                for member in 0..source.peers.count.max(destination.peers.count) {
                    let from = self.operand(plan, source, (member, tile), true, actions);
                    let to = self.operand(plan, destination, (member, tile), false, actions);
                    let (Some(from), Some(to)) = (from, to) else { continue };
                    let at = actions.places.len();
                    actions.places.extend([from, to]);
                    actions.moves.push(Move {
                        sources: at..at + 1,
                        destinations: at + 1..at + 2,
                        bytes: plan.tiling.length(part.at(round, member, partner), 1, tile),
                        completes: false,
                    });
                }
            }
        }
    }

    /// Locates one operand and adds the flags that guard it. `None` is a message to oneself.
    fn operand(
        &self,
        plan: &Plan,
        term: &Term,
        (member, tile): (u32, u64),
        incoming: bool,
        actions: &mut Actions,
    ) -> Option<Place> {
        let peer = term.peers.rank.at(self.round, member, self.partner);
        let at = term.at.at(self.round, member, self.partner);
        let buffer = |space| Place { rank: peer, space, offset: plan.tiling.offset(at, tile) };
        let (sender, receiver) = if incoming { (peer, plan.rank) } else { (plan.rank, peer) };
        let (flow, pace) = match term.storage {
            Storage::Input => return Some(buffer(Space::Input)),
            Storage::Output => return Some(buffer(Space::Output)),
            _ if peer == plan.rank => return None,
            Storage::Inbox => {
                return Some(Place { rank: receiver, space: Space::Inbox { sender }, offset: 0 });
            }
            Storage::Slot { flow, pace } => (flow, pace),
        };
        // The first messages find their slots vacant and nobody waits for the last ones' slots,
        // so every flag is down again when the operation ends.
        let (slot, chunk, reused, needed_again) = match pace {
            Pace::Single => (0, u64::from(at), false, false),
            Pace::Window { first, per_tile } => {
                let number = self.turn * u64::from(per_tile) + u64::from(first + self.round);
                let total = self.turns * u64::from(per_tile);
                let slot = number % plan.window;
                (
                    slot,
                    u64::from(at) * plan.window + slot,
                    number >= plan.window,
                    number + plan.window < total,
                )
            }
        };
        let filled = Flag { peer, flag: flow.filled(slot) };
        let vacant = Flag { peer, flag: flow.vacant(slot) };
        if incoming {
            actions.waits.push(filled);
            actions.signals.extend(needed_again.then_some(vacant));
        } else {
            actions.waits.extend(reused.then_some(vacant));
            actions.signals.push(filled);
        }
        Some(Place { rank: receiver, space: Space::Slab, offset: chunk * plan.tiling.chunk })
    }
}

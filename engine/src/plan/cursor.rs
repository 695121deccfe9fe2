//! Walks a channel's loops and spells each step out as waits, moves and signals.

use std::ops::Range;

use ringwright_types::Rank;

use super::{FlowControl, Op, Operand, Plan, Storage};

/// One of the binary flags between this rank and `peer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Semaphore {
    pub peer: Rank,
    pub index: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BufferKind {
    Input,
    Output,
    Scratch,
    LlBuffer { sender: Rank },
}

/// The start of an operand, in the memory of `rank`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferRef {
    pub rank: Rank,
    pub kind: BufferKind,
    pub offset: u64,
}

/// Sources folded into destinations; both are ranges of [`Actions::places`].
#[derive(Clone, Debug)]
pub struct ReduceCopy {
    pub sources: Range<usize>,
    pub destinations: Range<usize>,
    pub bytes: u64,
    pub is_last_reduction: bool,
}

/// One step: all waits, then all moves in any order, then all signals.
#[derive(Clone, Debug, Default)]
pub struct Actions {
    pub waits: Vec<Semaphore>,
    pub reduce_copies: Vec<ReduceCopy>,
    pub buffers: Vec<BufferRef>,
    pub signals: Vec<Semaphore>,
}

impl Actions {
    pub fn clear(&mut self) {
        self.waits.clear();
        self.reduce_copies.clear();
        self.buffers.clear();
        self.signals.clear();
    }

    #[inline]
    pub fn sources(&self, of: &ReduceCopy) -> &[BufferRef] {
        &self.buffers[of.sources.clone()]
    }

    #[inline]
    pub fn destinations(&self, of: &ReduceCopy) -> &[BufferRef] {
        &self.buffers[of.destinations.clone()]
    }

    /// Whether the step reads an inbox, which only the sender's greeting makes valid.
    pub fn reads_ll_buffer(&self) -> bool {
        let mut sources = self.reduce_copies.iter().flat_map(|each| self.sources(each));
        sources.any(|place| matches!(place.kind, BufferKind::LlBuffer { .. }))
    }
}

/// A position in one channel of a plan.
#[derive(Clone, Debug, Default)]
pub struct Cursor {
    channel: u32,
    partner: Rank,
    iterations: u64,
    stage: usize,
    iteration: u64,
    body: usize,
    round: u32,
    op: usize,
}

impl Cursor {
    pub fn new(plan: &Plan, channel: u32, partner: Rank) -> Self {
        Self { channel, partner, iterations: plan.iterations(channel), ..Self::default() }
    }

    /// The tiles that the present phase has done, and that it has.
    pub fn chunks(&self) -> (u64, u64) {
        (self.iteration, self.iterations)
    }

    /// Replaces `actions` with the next step's. Returns false after the last step.
    pub fn next(&mut self, plan: &Plan, actions: &mut Actions) -> bool {
        actions.clear();
        let phases = &plan.program(self.channel).stages;
        let Some(phase) = phases.get(self.stage).filter(|_| self.iterations > 0) else {
            return false;
        };
        let body = &phase[self.body];
        let stripe = u64::from(self.channel / plan.channels_per_group);
        let tile = stripe + self.iteration * u64::from(plan.channel_groups());
        self.expand(plan, &body.ops[self.op], tile, actions);

        self.op += 1;
        if self.op == body.ops.len() {
            (self.op, self.round) = (0, self.round + 1);
        }
        if self.round == body.rounds {
            (self.round, self.body) = (0, self.body + 1);
        }
        if self.body == phase.len() {
            (self.body, self.iteration) = (0, self.iteration + 1);
        }
        if self.iteration == self.iterations {
            (self.iteration, self.stage) = (0, self.stage + 1);
        }
        true
    }

    /// A step as it runs in the middle of a long message, where all slots are reused. Its moves are
    /// those of the last tile.
    pub fn steady(plan: &Plan, step: &Op, round: u32, partner: Rank, actions: &mut Actions) {
        actions.clear();
        let cursor = Self {
            partner,
            round,
            iteration: plan.pipeline_depth,
            iterations: 3 * plan.pipeline_depth,
            ..Self::default()
        };
        cursor.expand(plan, step, plan.chunking.chunks - 1, actions);
    }

    fn expand(&self, plan: &Plan, step: &Op, tile: u64, actions: &mut Actions) {
        let (round, partner) = (self.round, self.partner);
        let flags = |peers: &super::Peers, flag: u8| {
            let others = peers.at(round, partner).filter(|&peer| peer != plan.rank);
            others.map(move |peer| Semaphore { peer, index: flag })
        };
        match step {
            Op::Signal { peers, semaphore: flag } => actions.signals.extend(flags(peers, *flag)),
            Op::Wait { peers, semaphore: flag } => actions.waits.extend(flags(peers, *flag)),
            Op::Reduce {
                shard: part,
                span,
                sources,
                destinations,
                is_last_reduction: completes,
            } => {
                let part = part.at(round, 0, partner);
                let mut add = |terms: &[Operand], incoming: bool, space: BufferKind| {
                    let start = actions.buffers.len();
                    let own = BufferRef {
                        rank: plan.rank,
                        kind: space,
                        offset: plan.chunking.offset(part, tile),
                    };
                    for term in terms {
                        for member in 0..term.peers.count {
                            let place = self.operand(plan, term, (member, tile), incoming, actions);
                            actions.buffers.push(place.unwrap_or(own));
                        }
                    }
                    start..actions.buffers.len()
                };
                let sources = add(sources, true, BufferKind::Input);
                let destinations = add(destinations, false, BufferKind::Output);
                let bytes = plan.chunking.length(part, span.at(round, 0, partner), tile);
                actions.reduce_copies.push(ReduceCopy {
                    sources,
                    destinations,
                    bytes,
                    is_last_reduction: *completes,
                });
            }
            Op::Copy { shard: part, source, destination } => {
                for member in 0..source.peers.count.max(destination.peers.count) {
                    let from = self.operand(plan, source, (member, tile), true, actions);
                    let to = self.operand(plan, destination, (member, tile), false, actions);
                    let (Some(from), Some(to)) = (from, to) else { continue };
                    let at = actions.buffers.len();
                    actions.buffers.extend([from, to]);
                    actions.reduce_copies.push(ReduceCopy {
                        sources: at..at + 1,
                        destinations: at + 1..at + 2,
                        bytes: plan.chunking.length(part.at(round, member, partner), 1, tile),
                        is_last_reduction: false,
                    });
                }
            }
        }
    }

    /// Locates one operand and adds the flags that guard it. `None` is a message to oneself.
    fn operand(
        &self,
        plan: &Plan,
        term: &Operand,
        (member, tile): (u32, u64),
        incoming: bool,
        actions: &mut Actions,
    ) -> Option<BufferRef> {
        let peer = term.peers.rank.at(self.round, member, self.partner);
        let at = term.at.at(self.round, member, self.partner);
        let buffer =
            |space| BufferRef { rank: peer, kind: space, offset: plan.chunking.offset(at, tile) };
        let (sender, receiver) = if incoming { (peer, plan.rank) } else { (plan.rank, peer) };
        let (flow, pace) = match term.storage {
            Storage::Input => return Some(buffer(BufferKind::Input)),
            Storage::Output => return Some(buffer(BufferKind::Output)),
            _ if peer == plan.rank => return None,
            Storage::LlBuffer => {
                return Some(BufferRef {
                    rank: receiver,
                    kind: BufferKind::LlBuffer { sender },
                    offset: 0,
                });
            }
            Storage::Slot { phase: flow, flow_control: pace } => (flow, pace),
        };
        // The first messages find their slots vacant and nobody waits for the last ones' slots,
        // so every flag is down again when the operation ends.
        let (slot, chunk, reused, needed_again) = match pace {
            FlowControl::Implicit => (0, u64::from(at), false, false),
            FlowControl::Credits { first, per_chunk: per_tile } => {
                let number = self.iteration * u64::from(per_tile) + u64::from(first + self.round);
                let total = self.iterations * u64::from(per_tile);
                let slot = number % plan.pipeline_depth;
                (
                    slot,
                    u64::from(at) * plan.pipeline_depth + slot,
                    number >= plan.pipeline_depth,
                    number + plan.pipeline_depth < total,
                )
            }
        };
        let filled = Semaphore { peer, index: flow.data_ready(slot) };
        let vacant = Semaphore { peer, index: flow.credit(slot) };
        if incoming {
            actions.waits.push(filled);
            actions.signals.extend(needed_again.then_some(vacant));
        } else {
            actions.waits.extend(reused.then_some(vacant));
            actions.signals.push(filled);
        }
        Some(BufferRef {
            rank: receiver,
            kind: BufferKind::Scratch,
            offset: chunk * plan.chunking.chunk_bytes,
        })
    }
}

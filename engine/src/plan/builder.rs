//! The vocabulary in which an algorithm is written once and lowered to any path.
//!
//! An algorithm says whose inputs it combines and whose outputs get the result. On the direct path
//! that is all that happens. On the others, `offer` sends the inputs and `accept` stores the
//! results, both of which the direct path drops.

use super::{Flow, Index, Loop, Pace, Path, Peers, Program, Step, Storage, Term, WINDOW};
use crate::Rank;

/// How a slab is divided. All ranks of an operation must divide it alike.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slots {
    /// For team mates that offer inputs: one for each, or just one if only a root does.
    pub offers: u32,
    /// Likewise for those that deliver results.
    pub deliveries: u32,
    pub links: u32,
}

impl Slots {
    pub fn chunks(self) -> u32 {
        (self.offers + self.deliveries + self.links).max(1) * WINDOW as u32
    }
}

/// A sequence of messages to or from one peer.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub peer: Peers,
    pub flow: Flow,
    /// Which of the receiver's [`Slots::links`] it uses.
    pub slot: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The step's part of the inputs of these team members, who `offer` it.
    InputsOf(Peers),
    /// This rank's input, which has just one part.
    WholeInput,
    /// The step's part of this rank's output.
    Output,
    Link(Link),
}

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    /// The step's part of the outputs of these team members, who `accept` it.
    OutputsOf(Peers),
    /// This rank's output, which has just one part.
    WholeOutput,
    Link(Link),
}

#[derive(PartialEq)]
struct Sequence {
    peers: Peers,
    flow: Flow,
    incoming: bool,
}

pub struct Builder {
    rank: Rank,
    path: Path,
    slots: Slots,
    program: Program,
    rounds: u32,
    /// Messages so far, for each tile.
    sequences: Vec<(Sequence, u32)>,
}

impl Builder {
    pub fn new(rank: Rank, path: Path, slots: Slots) -> Self {
        let program = Program { phases: vec![Vec::new()], ..Program::default() };
        Self { rank, path, slots, program, rounds: 1, sequences: Vec::new() }
    }

    /// Adds ranks to greet. A set must not overlap an earlier one; a single rank may.
    pub fn greet(&mut self, peers: Peers) {
        let greets = &mut self.program.greets;
        let single = (peers == Peers::one(peers.rank.base)).then_some(peers.rank.base);
        let known = |rank| rank == self.rank || greets.iter().any(|set| set.contains(rank));
        if peers.count > 0 && !single.is_some_and(known) {
            greets.push(peers);
        }
    }

    pub fn next_phase(&mut self) {
        self.program.phases.push(Vec::new());
    }

    /// Starts a loop. The steps that follow run `rounds` times, and use each link at most once.
    pub fn repeat(&mut self, rounds: u32) {
        self.rounds = rounds;
        self.phase().push(Loop { rounds, steps: Vec::new() });
    }

    fn phase(&mut self) -> &mut Vec<Loop> {
        self.program.phases.last_mut().expect("a program starts with a phase")
    }

    /// Adds a step as it is.
    pub fn push(&mut self, step: Step) {
        if self.phase().is_empty() {
            self.repeat(1);
        }
        let in_slab = |term: &Term| matches!(term.storage, Storage::Slot { .. });
        self.program.needs_slab |= self.rounds > 0
            && match &step {
                Step::Reduce { sources, .. } => sources.iter().any(in_slab),
                Step::Copy { source, .. } => in_slab(source),
                Step::Signal { .. } | Step::Wait { .. } => false,
            };
        self.phase().last_mut().expect("just ensured").steps.push(step);
    }

    /// A term for this rank's own buffer.
    pub fn own(&self, storage: Storage, at: Index) -> Term {
        Term { peers: Peers::one(self.rank), storage, at }
    }

    fn message(&mut self, peers: Peers, flow: Flow, incoming: bool, at: Index) -> Term {
        if self.path == Path::Packet {
            return Term { peers, storage: Storage::Inbox, at: Index::ZERO };
        }
        let sequence = Sequence { peers, flow, incoming };
        let known = self.sequences.iter().position(|(other, _)| *other == sequence);
        let index = known.unwrap_or_else(|| {
            self.sequences.push((sequence, 0));
            self.sequences.len() - 1
        });
        let first = self.sequences[index].1;
        self.sequences[index].1 += self.rounds;
        Term {
            peers,
            storage: Storage::Slot { flow, pace: Pace::Window { first, per_tile: 0 } },
            at,
        }
    }

    /// A team's slots are numbered by how far round the team the sender is from the receiver.
    fn team_message(&mut self, peers: Peers, flow: Flow, incoming: bool) -> Term {
        let Slots { offers, deliveries, .. } = self.slots;
        let (base, count) = if flow == Flow::Inward { (0, offers) } else { (offers, deliveries) };
        let (sign, ahead) = (
            if incoming { 1 } else { -1 },
            i64::from(peers.rank.at(0, 0, 0)) - i64::from(self.rank),
        );
        let distance = Index::cycle(i64::from(sign) * ahead - 1, 0, count + 1);
        let slot = match count {
            0 | 1 => Index::constant(base),
            _ => Index { base, per_member: sign * peers.rank.per_member, ..distance },
        };
        self.message(peers, flow, incoming, slot)
    }

    fn link(&mut self, link: Link, incoming: bool) -> Term {
        let slot = self.slots.offers + self.slots.deliveries + link.slot;
        self.message(link.peer, link.flow, incoming, Index::constant(slot))
    }

    fn needs_messages(&self, peers: Peers) -> bool {
        let alone = peers.count == 1 && peers.contains(self.rank);
        self.path != Path::Direct && !alone
    }

    /// Makes `part` of the input, for each member, available to that member of `peers`.
    pub fn offer(&mut self, peers: Peers, part: Index) {
        if self.needs_messages(peers) {
            let source = self.own(Storage::Input, part);
            let destination = self.team_message(peers, Flow::Inward, false);
            self.push(Step::Copy { part, source, destination });
        }
    }

    /// Stores what each member of `peers` computed as that member's `part` of the output.
    pub fn accept(&mut self, peers: Peers, part: Index) {
        self.store(peers, Flow::Outward, part);
    }

    /// Stores what each member of `peers` has offered as that member's `part` of the output.
    pub fn take_offers(&mut self, peers: Peers, part: Index) {
        self.store(peers, Flow::Inward, part);
    }

    fn store(&mut self, peers: Peers, flow: Flow, part: Index) {
        if self.needs_messages(peers) {
            let source = self.team_message(peers, flow, true);
            let destination = self.own(Storage::Output, part);
            self.push(Step::Copy { part, source, destination });
        }
    }

    /// Copies the first `parts` of the input to the output.
    pub fn keep(&mut self, parts: u32) {
        let (peers, part) =
            (Peers { count: parts, ..Peers::one(self.rank) }, Index::members_from(0));
        let [source, destination] =
            [Storage::Input, Storage::Output].map(|storage| Term { peers, storage, at: part });
        self.push(Step::Copy { part, source, destination });
    }

    /// Folds `sources` into `destinations`. `completes` marks the last fold of an element.
    pub fn combine(
        &mut self,
        part: Index,
        sources: impl IntoIterator<Item = Source>,
        destinations: impl IntoIterator<Item = Destination>,
        completes: bool,
    ) {
        let sources = sources.into_iter().map(|source| match source {
            Source::InputsOf(peers) if self.needs_messages(peers) => {
                self.team_message(peers, Flow::Inward, true)
            }
            Source::InputsOf(peers) => Term { peers, storage: Storage::Input, at: part },
            Source::WholeInput => self.own(Storage::Input, Index::ZERO),
            Source::Output => self.own(Storage::Output, part),
            Source::Link(link) => self.link(link, true),
        });
        let sources = sources.collect();
        let destinations = destinations.into_iter().map(|destination| match destination {
            Destination::OutputsOf(peers) if self.needs_messages(peers) => {
                self.team_message(peers, Flow::Outward, false)
            }
            Destination::OutputsOf(peers) => Term { peers, storage: Storage::Output, at: part },
            Destination::WholeOutput => self.own(Storage::Output, Index::ZERO),
            Destination::Link(link) => self.link(link, false),
        });
        let destinations = destinations.collect();
        self.push(Step::Reduce {
            part,
            span: Index::constant(1),
            sources,
            destinations,
            completes,
        });
    }

    pub fn finish(mut self) -> Program {
        let count_messages = |term: &mut Term, incoming: bool| {
            if let Storage::Slot { flow, pace: Pace::Window { per_tile, .. } } = &mut term.storage {
                let sequence = Sequence { peers: term.peers, flow: *flow, incoming };
                *per_tile = self.sequences.iter().find(|s| s.0 == sequence).map_or(0, |s| s.1);
            }
        };
        for phase in &mut self.program.phases {
            phase.retain(|body| body.rounds > 0 && !body.steps.is_empty());
            for step in phase.iter_mut().flat_map(|body| &mut body.steps) {
                match step {
                    Step::Reduce { sources, destinations, .. } => {
                        sources.iter_mut().for_each(|term| count_messages(term, true));
                        destinations.iter_mut().for_each(|term| count_messages(term, false));
                    }
                    Step::Copy { source, destination, .. } => {
                        count_messages(source, true);
                        count_messages(destination, false);
                    }
                    Step::Signal { .. } | Step::Wait { .. } => {}
                }
            }
        }
        self.program.phases.retain(|phase| !phase.is_empty());
        self.program
    }
}

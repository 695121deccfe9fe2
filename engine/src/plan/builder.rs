//! The vocabulary in which an algorithm is written once and lowered to any path.
//!
//! An algorithm says whose inputs it combines and whose outputs get the result. On the direct path
//! that is all that happens. On the others, `offer` sends the inputs and `accept` stores the
//! results, both of which the direct path drops.

use ringwright_types::Rank;

use super::{
    FlowControl, Index, Loop, Op, Operand, PIPELINE_DEPTH, Peers, Phase, Program, Protocol, Storage,
};

/// How a slab is divided. All ranks of an operation must divide it alike.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slots {
    /// For team mates that offer inputs: one for each, or just one if only a root does.
    pub inputs: u32,
    /// Likewise for those that deliver results.
    pub outputs: u32,
    pub edges: u32,
}

impl Slots {
    pub fn total(self) -> u32 {
        (self.inputs + self.outputs + self.edges).max(1) * PIPELINE_DEPTH as u32
    }
}

/// A sequence of messages to or from one peer.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub peer: Peers,
    pub phase: Phase,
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
    Edge(Edge),
}

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    /// The step's part of the outputs of these team members, who `accept` it.
    OutputsOf(Peers),
    /// This rank's output, which has just one part.
    WholeOutput,
    Edge(Edge),
}

#[derive(PartialEq)]
struct Sequence {
    peers: Peers,
    phase: Phase,
    incoming: bool,
}

pub struct Builder {
    rank: Rank,
    protocol: Protocol,
    slots: Slots,
    program: Program,
    rounds: u32,
    /// Messages so far, for each tile.
    sequences: Vec<(Sequence, u32)>,
}

impl Builder {
    pub fn new(rank: Rank, path: Protocol, slots: Slots) -> Self {
        let program = Program { stages: vec![Vec::new()], ..Program::default() };
        Self { rank, protocol: path, slots, program, rounds: 1, sequences: Vec::new() }
    }

    /// Adds ranks to greet. A set must not overlap an earlier one; a single rank may.
    pub fn handshake_with(&mut self, peers: Peers) {
        let greets = &mut self.program.handshake_sets;
        let single = (peers == Peers::one(peers.rank.base)).then_some(peers.rank.base);
        let known = |rank| rank == self.rank || greets.iter().any(|set| set.contains(rank));
        if peers.count > 0 && !single.is_some_and(known) {
            greets.push(peers);
        }
    }

    pub fn next_stage(&mut self) {
        self.program.stages.push(Vec::new());
    }

    /// Starts a loop. The steps that follow run `rounds` times, and use each link at most once.
    pub fn repeat(&mut self, rounds: u32) {
        self.rounds = rounds;
        self.stage().push(Loop { rounds, ops: Vec::new() });
    }

    fn stage(&mut self) -> &mut Vec<Loop> {
        self.program.stages.last_mut().expect("a program starts with a phase")
    }

    /// Adds a step as it is.
    pub fn push(&mut self, step: Op) {
        if self.stage().is_empty() {
            self.repeat(1);
        }
        let in_slab = |term: &Operand| matches!(term.storage, Storage::Slot { .. });
        self.program.needs_scratch |= self.rounds > 0
            && match &step {
                Op::Reduce { sources, .. } => sources.iter().any(in_slab),
                Op::Copy { source, .. } => in_slab(source),
                Op::Signal { .. } | Op::Wait { .. } => false,
            };
        self.stage().last_mut().expect("just ensured").ops.push(step);
    }

    /// A term for this rank's own buffer.
    pub fn own(&self, storage: Storage, at: Index) -> Operand {
        Operand { peers: Peers::one(self.rank), storage, at }
    }

    fn message(&mut self, peers: Peers, flow: Phase, incoming: bool, at: Index) -> Operand {
        if self.protocol == Protocol::Ll {
            return Operand { peers, storage: Storage::LlBuffer, at: Index::ZERO };
        }
        let sequence = Sequence { peers, phase: flow, incoming };
        let known = self.sequences.iter().position(|(other, _)| *other == sequence);
        let index = known.unwrap_or_else(|| {
            self.sequences.push((sequence, 0));
            self.sequences.len() - 1
        });
        let first = self.sequences[index].1;
        self.sequences[index].1 += self.rounds;
        Operand {
            peers,
            storage: Storage::Slot {
                phase: flow,
                flow_control: FlowControl::Credits { first, per_chunk: 0 },
            },
            at,
        }
    }

    /// A team's slots are numbered by how far round the team the sender is from the receiver.
    fn local_message(&mut self, peers: Peers, flow: Phase, incoming: bool) -> Operand {
        let Slots { inputs: offers, outputs: deliveries, .. } = self.slots;
        let (base, count) = if flow == Phase::Reduce { (0, offers) } else { (offers, deliveries) };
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

    fn edge(&mut self, link: Edge, incoming: bool) -> Operand {
        let slot = self.slots.inputs + self.slots.outputs + link.slot;
        self.message(link.peer, link.phase, incoming, Index::constant(slot))
    }

    fn needs_messages(&self, peers: Peers) -> bool {
        let alone = peers.count == 1 && peers.contains(self.rank);
        self.protocol != Protocol::Direct && !alone
    }

    /// Makes `part` of the input, for each member, available to that member of `peers`.
    pub fn send_input(&mut self, peers: Peers, part: Index) {
        if self.needs_messages(peers) {
            let source = self.own(Storage::Input, part);
            let destination = self.local_message(peers, Phase::Reduce, false);
            self.push(Op::Copy { shard: part, source, destination });
        }
    }

    /// Stores what each member of `peers` computed as that member's `part` of the output.
    pub fn recv_output(&mut self, peers: Peers, part: Index) {
        self.store(peers, Phase::Broadcast, part);
    }

    /// Stores what each member of `peers` has offered as that member's `part` of the output.
    pub fn recv_input(&mut self, peers: Peers, part: Index) {
        self.store(peers, Phase::Reduce, part);
    }

    fn store(&mut self, peers: Peers, flow: Phase, part: Index) {
        if self.needs_messages(peers) {
            let source = self.local_message(peers, flow, true);
            let destination = self.own(Storage::Output, part);
            self.push(Op::Copy { shard: part, source, destination });
        }
    }

    /// Copies the first `parts` of the input to the output.
    pub fn copy_local(&mut self, parts: u32) {
        let (peers, part) =
            (Peers { count: parts, ..Peers::one(self.rank) }, Index::members_from(0));
        let [source, destination] =
            [Storage::Input, Storage::Output].map(|storage| Operand { peers, storage, at: part });
        self.push(Op::Copy { shard: part, source, destination });
    }

    /// Folds `sources` into `destinations`. `completes` marks the last fold of an element.
    pub fn reduce(
        &mut self,
        part: Index,
        sources: impl IntoIterator<Item = Source>,
        destinations: impl IntoIterator<Item = Destination>,
        completes: bool,
    ) {
        let sources = sources.into_iter().map(|source| match source {
            Source::InputsOf(peers) if self.needs_messages(peers) => {
                self.local_message(peers, Phase::Reduce, true)
            }
            Source::InputsOf(peers) => Operand { peers, storage: Storage::Input, at: part },
            Source::WholeInput => self.own(Storage::Input, Index::ZERO),
            Source::Output => self.own(Storage::Output, part),
            Source::Edge(link) => self.edge(link, true),
        });
        let sources = sources.collect();
        let destinations = destinations.into_iter().map(|destination| match destination {
            Destination::OutputsOf(peers) if self.needs_messages(peers) => {
                self.local_message(peers, Phase::Broadcast, false)
            }
            Destination::OutputsOf(peers) => Operand { peers, storage: Storage::Output, at: part },
            Destination::WholeOutput => self.own(Storage::Output, Index::ZERO),
            Destination::Edge(link) => self.edge(link, false),
        });
        let destinations = destinations.collect();
        self.push(Op::Reduce {
            shard: part,
            span: Index::constant(1),
            sources,
            destinations,
            is_last_reduction: completes,
        });
    }

    pub fn finish(mut self) -> Program {
        let count_messages = |term: &mut Operand, incoming: bool| {
            if let Storage::Slot {
                phase: flow,
                flow_control: FlowControl::Credits { per_chunk: per_tile, .. },
            } = &mut term.storage
            {
                let sequence = Sequence { peers: term.peers, phase: *flow, incoming };
                *per_tile = self.sequences.iter().find(|s| s.0 == sequence).map_or(0, |s| s.1);
            }
        };
        for phase in &mut self.program.stages {
            phase.retain(|body| body.rounds > 0 && !body.ops.is_empty());
            for step in phase.iter_mut().flat_map(|body| &mut body.ops) {
                match step {
                    Op::Reduce { sources, destinations, .. } => {
                        sources.iter_mut().for_each(|term| count_messages(term, true));
                        destinations.iter_mut().for_each(|term| count_messages(term, false));
                    }
                    Op::Copy { source, destination, .. } => {
                        count_messages(source, true);
                        count_messages(destination, false);
                    }
                    Op::Signal { .. } | Op::Wait { .. } => {}
                }
            }
        }
        self.program.stages.retain(|phase| !phase.is_empty());
        self.program
    }
}

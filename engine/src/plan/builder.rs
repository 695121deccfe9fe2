//! The vocabulary in which an algorithm is written once and lowered to any path.
//!
//! An algorithm says whose inputs it combines and whose outputs get the result. On the direct path
//! that is all that happens. On the others, `send_input` sends the inputs and `recv_output` stores the
//! results, both of which the direct path drops.

use ringwright_types::Rank;

use super::{
    FlowControl, Index, Loop, Op, Opening, Operand, PIPELINE_DEPTH, Peers, Phase, Program,
    Protocol, Storage,
};

/// How a scratch buffer is divided. All ranks of an operation must divide it alike.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slots {
    /// For local peers that send inputs: one for each, or just one if only a root does.
    pub inputs: u32,
    /// Likewise for those that deliver results.
    pub outputs: u32,
    pub edges: u32,
}

/// What a plan needs of a scratch buffer, in chunks.
#[derive(Clone, Copy, Debug)]
pub struct SlotCounts {
    /// For all the messages that can be on their way to a rank.
    pub received: u32,
    /// The most that one op sends to remote peers.
    pub sent_at_once: u32,
    pub pipeline_depth: u64,
}

impl Slots {
    /// The counts for a plan whose ops each send one chunk to remote peers.
    pub fn counts(self) -> SlotCounts {
        self.counts_at_depth(PIPELINE_DEPTH)
    }

    pub fn counts_at_depth(self, pipeline_depth: u64) -> SlotCounts {
        let sequences = (self.inputs + self.outputs + self.edges).max(1);
        SlotCounts { received: sequences * pipeline_depth as u32, sent_at_once: 1, pipeline_depth }
    }
}

impl SlotCounts {
    /// The counts for slots without credits.
    pub fn plain(received: u32) -> Self {
        Self { received, sent_at_once: 1, pipeline_depth: PIPELINE_DEPTH }
    }

    pub fn sending(self, sent_at_once: u32) -> Self {
        Self { sent_at_once, ..self }
    }
}

/// A sequence of messages to or from one peer.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub peer: Peers,
    pub phase: Phase,
    /// Which of the receiver's [`Slots::edges`] it uses.
    pub slot: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// The op's shard of the inputs of these local ranks, who call `send_input`.
    InputsOf(Peers),
    /// This rank's input, which has just one shard.
    WholeInput,
    /// The op's shard of this rank's output.
    Output,
    Edge(Edge),
}

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    /// The op's shard of the outputs of these local ranks, who call `recv_output`.
    OutputsOf(Peers),
    /// This rank's output, which has just one shard.
    WholeOutput,
    Edge(Edge),
}

#[derive(PartialEq)]
struct Sequence {
    peers: Peers,
    phase: Phase,
    is_source: bool,
}

pub struct Builder {
    rank: Rank,
    protocol: Protocol,
    slots: Slots,
    program: Program,
    rounds: u32,
    /// Messages so far, for each chunk.
    sequences: Vec<(Sequence, u32)>,
}

impl Builder {
    pub fn new(rank: Rank, path: Protocol, slots: Slots) -> Self {
        let program = Program { stages: vec![Vec::new()], ..Program::default() };
        Self { rank, protocol: path, slots, program, rounds: 1, sequences: Vec::new() }
    }

    /// Adds peers for the handshake. A set must not overlap an earlier one; a single rank may.
    pub fn handshake_with(&mut self, peers: Peers) {
        let sets = &mut self.program.handshake_sets;
        let single = (peers == Peers::one(peers.rank.base)).then_some(peers.rank.base);
        let known = |rank| rank == self.rank || sets.iter().any(|set| set.contains(rank));
        if peers.count > 0 && !single.is_some_and(known) {
            sets.push(peers);
        }
    }

    pub fn next_stage(&mut self) {
        self.program.stages.push(Vec::new());
    }

    /// Starts a loop. The ops that follow run `rounds` times, and use each edge at most once.
    pub fn repeat(&mut self, rounds: u32) {
        self.rounds = rounds;
        self.stage().push(Loop { rounds, ops: Vec::new() });
    }

    fn stage(&mut self) -> &mut Vec<Loop> {
        self.program.stages.last_mut().expect("a program starts with a stage")
    }

    /// Adds an op as it is.
    pub fn push(&mut self, op: Op) {
        if self.stage().is_empty() {
            self.repeat(1);
        }

        self.stage().last_mut().expect("just ensured").ops.push(op);
    }

    /// An operand for this rank's own buffer.
    pub fn own(&self, storage: Storage, at: Index) -> Operand {
        Operand { peers: Peers::one(self.rank), storage, at }
    }

    fn message(&mut self, peers: Peers, phase: Phase, is_source: bool, at: Index) -> Operand {
        if self.protocol == Protocol::Ll {
            return Operand { peers, storage: Storage::LlBuffer, at: Index::ZERO };
        }
        let sequence = Sequence { peers, phase, is_source };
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
                phase,
                flow_control: FlowControl::Credits { first, per_chunk: 0 },
            },
            at,
        }
    }

    /// Local peers' slots are numbered by how far round the node the sender is from the receiver.
    fn local_message(&mut self, peers: Peers, phase: Phase, is_source: bool) -> Operand {
        let Slots { inputs, outputs, .. } = self.slots;
        let (base, count) = if phase == Phase::Reduce { (0, inputs) } else { (inputs, outputs) };
        let sign = if is_source { 1 } else { -1 };
        let ahead = i64::from(peers.rank.at(0, 0, 0)) - i64::from(self.rank);
        let distance = Index::cycle(i64::from(sign) * ahead - 1, 0, count + 1);
        let slot = match count {
            0 | 1 => Index::constant(base),
            _ => Index { base, per_member: sign * peers.rank.per_member, ..distance },
        };
        self.message(peers, phase, is_source, slot)
    }

    fn edge(&mut self, edge: Edge, is_source: bool) -> Operand {
        let slot = self.slots.inputs + self.slots.outputs + edge.slot;
        self.message(edge.peer, edge.phase, is_source, Index::constant(slot))
    }

    fn needs_messages(&self, peers: Peers) -> bool {
        let alone = peers.count == 1 && peers.contains(self.rank);
        self.protocol != Protocol::Direct && !alone
    }

    /// Makes `shard` of the input, for each member, available to that member of `peers`.
    pub fn send_input(&mut self, peers: Peers, shard: Index) {
        if self.needs_messages(peers) {
            let source = self.own(Storage::Input, shard);
            let destination = self.local_message(peers, Phase::Reduce, false);
            self.push(Op::Copy { shard, source, destination });
        }
    }

    /// Stores what each member of `peers` computed as that member's `shard` of the output.
    pub fn recv_output(&mut self, peers: Peers, shard: Index) {
        self.store(peers, Phase::Broadcast, shard);
    }

    /// Stores what each member of `peers` has sent as that member's `shard` of the output.
    pub fn recv_input(&mut self, peers: Peers, shard: Index) {
        self.store(peers, Phase::Reduce, shard);
    }

    fn store(&mut self, peers: Peers, phase: Phase, shard: Index) {
        if self.needs_messages(peers) {
            let source = self.local_message(peers, phase, true);
            let destination = self.own(Storage::Output, shard);
            self.push(Op::Copy { shard, source, destination });
        }
    }

    /// Copies the first `shards` of the input to the output.
    pub fn copy_local(&mut self, shards: u32) {
        let peers = Peers { count: shards, ..Peers::one(self.rank) };
        let shard = Index::members_from(0);
        let [source, destination] =
            [Storage::Input, Storage::Output].map(|storage| Operand { peers, storage, at: shard });
        self.push(Op::Copy { shard, source, destination });
    }

    /// Reduces `sources` into `destinations`. `is_last_reduction` marks the last reduction of an element.
    pub fn reduce(
        &mut self,
        shard: Index,
        sources: impl IntoIterator<Item = Source>,
        destinations: impl IntoIterator<Item = Destination>,
        is_last_reduction: bool,
    ) {
        let sources = sources.into_iter().map(|source| match source {
            Source::InputsOf(peers) if self.needs_messages(peers) => {
                self.local_message(peers, Phase::Reduce, true)
            }
            Source::InputsOf(peers) => Operand { peers, storage: Storage::Input, at: shard },
            Source::WholeInput => self.own(Storage::Input, Index::ZERO),
            Source::Output => self.own(Storage::Output, shard),
            Source::Edge(edge) => self.edge(edge, true),
        });
        let sources = sources.collect();
        let destinations = destinations.into_iter().map(|destination| match destination {
            Destination::OutputsOf(peers) if self.needs_messages(peers) => {
                self.local_message(peers, Phase::Broadcast, false)
            }
            Destination::OutputsOf(peers) => Operand { peers, storage: Storage::Output, at: shard },
            Destination::WholeOutput => self.own(Storage::Output, Index::ZERO),
            Destination::Edge(edge) => self.edge(edge, false),
        });
        let destinations = destinations.collect();
        self.push(Op::Reduce {
            shard,
            span: Index::constant(1),
            sources,
            destinations,
            is_last_reduction,
        });
    }

    pub fn finish(mut self, opening: Opening) -> Program {
        let count_messages = |operand: &mut Operand, is_source: bool| {
            if let Storage::Slot { phase, flow_control: FlowControl::Credits { per_chunk, .. } } =
                &mut operand.storage
            {
                let sequence = Sequence { peers: operand.peers, phase: *phase, is_source };
                *per_chunk = self.sequences.iter().find(|s| s.0 == sequence).map_or(0, |s| s.1);
            }
        };
        for stage in &mut self.program.stages {
            stage.retain(|body| body.rounds > 0 && !body.ops.is_empty());
            for op in stage.iter_mut().flat_map(|body| &mut body.ops) {
                match op {
                    Op::Reduce { sources, destinations, .. } => {
                        for operand in sources.iter_mut() {
                            count_messages(operand, true);
                        }
                        for operand in destinations.iter_mut() {
                            count_messages(operand, false);
                        }
                    }
                    Op::Copy { source, destination, .. } => {
                        count_messages(source, true);
                        count_messages(destination, false);
                    }
                    Op::Signal { .. } | Op::Wait { .. } | Op::Control(_) => {}
                }
            }
        }
        self.program.stages.retain(|stage| !stage.is_empty());
        self.program.lower(self.protocol, opening);
        self.program
    }
}

//! Flow fidelity in the event loop: an operation starts when its last rank has arrived, and then
//! runs as one flow.

use ringwright_engine::plan::Protocol;
use ringwright_engine::protocol::WorkBatch;
use std::collections::BTreeMap;
use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;

use ringwright_engine::algorithms::point_to_point::Role;
use ringwright_engine::protocol::layout::status;
use ringwright_engine::protocol::progress::Awaited;
use ringwright_engine::protocol::{
    Cause, DevComm, ExecutionPlan, Failure, OwnedWorkBatch, PadSet, Work, progress,
};
use ringwright_engine::tuner::PlanQuery;
use ringwright_types::operation::Collective;
use ringwright_types::{Address, Rank};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Event, World};
use crate::flow::sharing::Sharing;
use crate::flow::{CACHED, Estimate, EstimateArgs};
use crate::memory::Memory;
use crate::network::LinkId;
use crate::timing::{Pricing, Wire};
use crate::{Time, flow};

/// In larger operations, what early ranks do before the last arrives is left out.
const MAX_STAGGERED_RANKS: usize = 256;
/// Head starts are rounded to this share of an operation's time, so that estimates can be reused.
const STAGGER_STEP: f64 = 0.01;

/// A communicator's address, and for a transfer its sender and receiver.
pub type Channel = (usize, Option<(Rank, Rank)>);

/// All that an estimate depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Case {
    /// The plan's address.
    execution_plan: usize,
    pair: Option<(Rank, Rank)>,
    falls_back: bool,
    executors: u32,
    /// For each rank, the nanoseconds by which it came before the last; or empty.
    head_starts: Vec<u32>,
}

struct Arrival {
    comm: Arc<DevComm>,
    stream: usize,
    tag: u64,
    at: Time,
    /// Its first channel's progress record, which stands for all.
    record: Option<Address>,
}

/// An operation that some ranks have reached.
struct PendingOp {
    work: Work,
    since: Time,
    arrivals: Vec<Arrival>,
    all_peer_accessible: bool,
}

impl PendingOp {
    fn missing_rank(&self, pair: Option<(Rank, Rank)>) -> Option<Rank> {
        let present: FxHashSet<_> = self.arrivals.iter().map(|each| each.comm.rank).collect();
        members(&self.arrivals[0].comm, pair).find(|rank| !present.contains(rank))
    }

    fn show(&self, memory: &mut Memory, chunks: u64, wait: u64) {
        let [kind, count] = self.work.execution_plan.operation.signature();
        for (record, tag) in self.arrivals.iter().filter_map(|each| Some((each.record?, each.tag)))
        {
            let words = (record..).step_by(8).zip([kind, count, tag, chunks, wait]);
            for (at, word) in words {
                memory.set_word(at, word);
            }
        }
    }

    fn show_waiting(&self, memory: &mut Memory, pair: Option<(Rank, Rank)>) {
        let wait =
            self.missing_rank(pair).map(|rank| progress::wait_word(Awaited::Handshake, rank));
        self.show(memory, 0, wait.unwrap_or(0));
    }
}

#[derive(Default)]
pub struct Flows {
    /// By the order in which they began, which keeps sweeps deterministic.
    pending_ops: BTreeMap<u64, (Channel, PendingOp)>,
    open: FxHashMap<Channel, u64>,
    /// For each pair, the calls of the rank that is ahead: its rank, and their signatures.
    unmatched: FxHashMap<Channel, (Rank, VecDeque<[u64; 2]>)>,
    running: FxHashMap<u64, PendingOp>,
    estimates: FxHashMap<Case, (Arc<ExecutionPlan>, Arc<Estimate>)>,
    sharing: Sharing,
    begun: u64,
}

impl Flows {
    pub fn waiting(&self) -> usize {
        self.pending_ops.len()
    }
}

/// The sender and the receiver, which for a local copy are the same; `None` for a collective.
pub fn pair(comm: &DevComm, work: &Work) -> Option<(Rank, Rank)> {
    match work.execution_plan.pad_set {
        PadSet::Send => Some((comm.rank, work.partner)),
        PadSet::Receive => Some((work.partner, comm.rank)),
        PadSet::Collective => (work.execution_plan.operation.collective == Collective::SendRecv)
            .then_some((comm.rank, comm.rank)),
    }
}

pub fn members(
    comm: &DevComm,
    pair: Option<(Rank, Rank)>,
) -> Box<dyn ExactSizeIterator<Item = Rank>> {
    match pair {
        None => Box::new(0..comm.layout.ranks),
        Some((from, to)) => Box::new([from, to].into_iter().take(if from == to { 1 } else { 2 })),
    }
}

impl World {
    pub(super) fn start_flows(&mut self, stream: usize, held: &OwnedWorkBatch) {
        let launch = held.as_batch();
        let comm = launch.dev_comm;
        self.streams[stream].running = launch.works.len();
        for work in launch.works {
            let row = comm.layout.first_row(work.execution_plan.pad_set);
            let record =
                comm.peers.first().map(|_| comm.own().comm_buffer + comm.layout.record(row));
            let arrival =
                Arrival { comm: comm.clone(), stream, tag: launch.tag, at: self.now, record };
            if !comm.peers.is_empty() && self.memory.word(comm.own().status + status::FAILURE) != 0
            {
                self.part_finished(stream);
                continue;
            }
            let channel = (Arc::as_ptr(&comm.comm_topology) as usize, pair(comm, work));
            if work.execution_plan.pad_set != PadSet::Collective
                && !self.match_transfer(channel, &arrival, work)
            {
                self.part_finished(stream);
                continue;
            }
            // An eager send waits for nobody, so it is no flow. It takes only a few events.
            if work.execution_plan.plan.protocol == Protocol::Ll && channel.1.is_some() {
                self.streams[stream].running -= 1;
                self.start_executors(stream, &WorkBatch { works: slice::from_ref(work), ..launch });
                continue;
            }
            let flows = &mut self.flows;
            let id = *flows.open.entry(channel).or_insert_with(|| {
                flows.begun += 1;
                flows.begun
            });
            let fresh = || {
                (
                    channel,
                    PendingOp {
                        work: work.clone(),
                        since: self.now,
                        arrivals: Vec::new(),
                        all_peer_accessible: true,
                    },
                )
            };
            let (_, pending_op) = flows.pending_ops.entry(id).or_insert_with(fresh);
            pending_op.all_peer_accessible &= work.peer_accessible;
            pending_op.arrivals.push(arrival);
            let first = pending_op.arrivals[0].comm.clone();
            let signatures =
                [&pending_op.work, work].map(|work| work.execution_plan.operation.signature());
            if signatures[0] != signatures[1] {
                for (at, word) in
                    (first.own().status + status::SIGNATURES..).step_by(8).zip(signatures.concat())
                {
                    self.memory.set_word(at, word);
                }
                self.fail_pending_op(
                    id,
                    Failure { cause: Cause::Mismatch, culprit: comm.rank, reporter: first.rank },
                );
            } else if pending_op.arrivals.len() == members(comm, channel.1).len() {
                self.launch_flow(id, launch.blocks_for(work, self.executors_of(stream)));
            } else if let Some(limit) = comm.timeout {
                self.next_deadline = self.next_deadline.min(pending_op.since + limit.as_secs_f64());
            }
        }
    }

    /// Compares a send with its receive, since only one of them may be eager. After a mismatch,
    /// the rank has failed and this returns false.
    fn match_transfer(&mut self, channel: Channel, arrival: &Arrival, work: &Work) -> bool {
        let comm = &arrival.comm;
        let own = work.execution_plan.operation.signature();
        let (ahead, calls) =
            self.flows.unmatched.entry(channel).or_insert((comm.rank, VecDeque::new()));
        let Some(theirs) = calls.pop_front_if(|_| *ahead != comm.rank) else {
            calls.push_back(own);
            return true;
        };
        if calls.is_empty() {
            self.flows.unmatched.remove(&channel);
        }
        if own == theirs {
            return true;
        }
        let block = comm.own().status;
        for (at, word) in (block + status::SIGNATURES..).step_by(8).zip([own, theirs].concat()) {
            self.memory.set_word(at, word);
        }
        let failure =
            Failure { cause: Cause::Mismatch, culprit: work.partner, reporter: comm.rank };
        self.memory.set_word(block + status::TAG, arrival.tag);
        self.memory.set_word(block + status::FAILURE, failure.word());
        false
    }

    fn take_pending_op(&mut self, id: u64) -> Option<(Channel, PendingOp)> {
        self.flows
            .pending_ops
            .remove(&id)
            .inspect(|(channel, _)| _ = self.flows.open.remove(channel))
    }

    fn fail_pending_op(&mut self, id: u64, failure: Failure) {
        let Some(((_, pair), pending_op)) = self.take_pending_op(id) else { return };
        pending_op.show_waiting(&mut self.memory, pair);
        for Arrival { comm, stream, tag, .. } in pending_op.arrivals {
            self.memory.set_word(comm.own().status + status::TAG, tag);
            self.memory.set_word(comm.own().status + status::FAILURE, failure.word());
            self.part_finished(stream);
        }
    }

    /// Fails the operations whose absent ranks have failed, left or missed the deadline.
    pub(super) fn sweep_pending_ops(&mut self) {
        let mut failures = Vec::new();
        for (&id, ((_, pair), pending_op)) in &self.flows.pending_ops {
            let comm = &pending_op.arrivals[0].comm;
            let words = members(comm, *pair).flat_map(|rank| {
                [status::FAILURE, status::REQUEST]
                    .map(|word| comm.peers[rank as usize].status + word)
            });
            let declared =
                words.into_iter().find_map(|word| Failure::from_word(self.memory.word(word)));
            let culprit = pending_op.missing_rank(*pair).unwrap_or(comm.rank);
            let deadline =
                comm.timeout.map_or(Time::INFINITY, |limit| pending_op.since + limit.as_secs_f64());
            match declared.or((self.now >= deadline).then_some(Failure {
                cause: Cause::Timeout,
                culprit,
                reporter: comm.rank,
            })) {
                Some(failure) => failures.push((id, failure)),
                None => self.next_deadline = self.next_deadline.min(deadline),
            }
        }
        for (id, failure) in failures {
            self.fail_pending_op(id, failure);
        }
    }

    fn launch_flow(&mut self, id: u64, executors: u32) {
        let Some(((_, pair), pending_op)) = self.take_pending_op(id) else { return };
        let execution_plan = pending_op.work.execution_plan.clone();
        let comm = pending_op.arrivals[0].comm.clone();
        let falls_back = execution_plan.fallback.is_some() && !pending_op.all_peer_accessible;
        let address = Arc::as_ptr(&execution_plan) as usize;
        let mut case =
            Case { execution_plan: address, pair, falls_back, executors, head_starts: Vec::new() };
        let mut estimate = self.cached_estimate(&comm, &execution_plan, &case);
        let step = STAGGER_STEP * estimate.time;
        let ranks = pending_op.arrivals.len();
        if pair.is_none() && ranks <= MAX_STAGGERED_RANKS && self.now - pending_op.since > step {
            case.head_starts = vec![0; ranks];
            for arrival in &pending_op.arrivals {
                let early = (self.now - arrival.at).min(estimate.time);
                case.head_starts[arrival.comm.rank as usize] =
                    ((early / step).round() * step * 1e9) as u32;
            }
            estimate = self.cached_estimate(&comm, &execution_plan, &case);
        }
        self.note_usage(
            pending_op.arrivals[0].tag,
            estimate.channel_time,
            estimate.loads.iter().zip(&estimate.carrying).map(|(load, &seconds)| (load.0, seconds)),
        );

        let first = &pending_op.arrivals[0];
        let uses = |link| estimate.loads.iter().any(|load| load.0 == link);
        let link_up = self.meet_outages(first.tag, uses);
        self.flows.running.insert(id, pending_op);
        self.disturb(|sharing, now| {
            sharing.start(id, estimate, now);
            sharing.hold(id, now, link_up);
        });
    }

    fn cached_estimate(
        &mut self,
        comm: &DevComm,
        execution_plan: &Arc<ExecutionPlan>,
        case: &Case,
    ) -> Arc<Estimate> {
        if let Some((_, known)) = self.flows.estimates.get(case) {
            return known.clone();
        }
        if self.flows.estimates.len() >= CACHED {
            self.flows.estimates.clear();
        }
        let estimate = Arc::new(self.estimate(comm, execution_plan, case));
        self.flows.estimates.insert(case.clone(), (execution_plan.clone(), estimate.clone()));
        estimate
    }

    fn estimate(&self, comm: &DevComm, execution_plan: &ExecutionPlan, case: &Case) -> Estimate {
        let Case { pair, falls_back, executors, ref head_starts, .. } = *case;
        let most = head_starts.iter().max().copied().unwrap_or(0);
        let arrivals: Vec<_> =
            head_starts.iter().map(|early| f64::from(most - early) / 1e9).collect();
        let plan = |rank: Rank| {
            let (role, partner) = match pair {
                None => (None, 0),
                Some((from, to)) if from == to => (Some(Role::Local), rank),
                Some((from, to)) => {
                    if rank == from {
                        (Some(Role::Send), to)
                    } else {
                        (Some(Role::Receive), from)
                    }
                }
            };
            let call = PlanQuery {
                algorithm: None,
                operation: execution_plan.operation,
                role,
                rank,
                comm_topology: &comm.comm_topology,
                layout: &comm.layout,
            };
            let ExecutionPlan { plan, fallback, .. } =
                Arc::into_inner(self.tuner.execution_plan(&call))
                    .expect("only `SharedPlans` shares");
            match fallback {
                Some(fallback) if falls_back => (fallback, partner),
                _ => (plan, partner),
            }
        };
        let pricing =
            Pricing { network: &self.network, comm, wire: Wire::of(execution_plan, comm) };
        let period = comm.comm_topology.topology.ranks_per_node;
        flow::estimate(
            &pricing,
            members(comm, pair).map(plan),
            EstimateArgs {
                executors,
                period,
                handshakes: 1 + u32::from(falls_back),
                arrivals: &arrivals,
            },
        )
    }

    /// All changes of one instant are followed by one rebalancing.
    fn disturb(&mut self, change: impl FnOnce(&mut Sharing, Time)) {
        let was_disturbed = self.flows.sharing.is_disturbed();
        change(&mut self.flows.sharing, self.now);
        if !was_disturbed && self.flows.sharing.is_disturbed() {
            self.events.schedule(self.now, Event::Rebalance);
        }
    }

    pub(super) fn rebalance(&mut self) {
        for id in self.flows.sharing.rebalance(self.now) {
            if let Some(end) = self.flows.sharing.end(id) {
                self.events.schedule(end, Event::FlowEnds(id));
            }
        }
    }

    /// An end that a change of pace has put off is ignored.
    pub(super) fn end_flow(&mut self, id: u64) {
        if self.flows.sharing.end(id).is_some_and(|end| end <= self.now) {
            self.flows.sharing.add_use(id, self.now, &mut self.links_busy);
            if let Some((link, seconds)) = self.flows.sharing.rivalry(id, self.now)
                && let Some(running) = self.flows.running.get(&id)
            {
                self.history.usage_of(running.arrivals[0].tag).add_rivals(link, seconds);
            }
            self.disturb(|sharing, _| sharing.stop(id));
            let Some(PendingOp { work, arrivals, .. }) = self.flows.running.remove(&id) else {
                return;
            };
            for Arrival { stream, record, .. } in arrivals {
                if let Some(record) = record {
                    let moved = self.memory.word(record + progress::MOVED);
                    self.memory.set_word(
                        record + progress::MOVED,
                        moved.wrapping_add(work.execution_plan.plan.chunking.end),
                    );
                    self.memory.set_word(record + progress::SIGNATURE, 0);
                }
                self.part_finished(stream);
            }
        }
    }

    /// Stops the flows that use a link which has just gone down.
    pub(super) fn hold_flows(&mut self, link: LinkId) {
        for id in self.flows.sharing.users_of(link).collect::<Vec<_>>() {
            let tag = self.flows.running[&id].arrivals[0].tag;
            let link_up = self.meet_outages(tag, |used| used == link);
            self.flows.sharing.hold(id, self.now, link_up);
            if let Some(end) = self.flows.sharing.end(id).filter(|end| end.is_finite()) {
                self.events.schedule(end, Event::FlowEnds(id));
            }
        }
    }

    /// Takes a dead rank out of the operations that it was waiting in.
    pub(super) fn withdraw(&mut self, stream: usize) {
        let Flows { pending_ops, open, .. } = &mut self.flows;
        pending_ops.retain(|_, (channel, pending_op)| {
            pending_op.arrivals.retain(|arrival| arrival.stream != stream);
            !pending_op.arrivals.is_empty() || open.remove(channel).is_none()
        });
    }

    /// For how long each link has carried bytes, those of running flows too.
    pub fn link_use(&self) -> Vec<Time> {
        let mut busy = self.links_busy.clone();
        for &id in self.flows.running.keys() {
            self.flows.sharing.add_use(id, self.now, &mut busy);
        }
        busy
    }

    /// Flows keep no progress records as they go, so this writes them.
    pub fn write_records(&mut self) {
        const CHUNKS: u64 = 1000;
        for ((_, pair), pending_op) in self.flows.pending_ops.values() {
            pending_op.show_waiting(&mut self.memory, *pair);
        }
        let mut running: Vec<_> = self.flows.running.iter().collect();
        running.sort_by_key(|flow| flow.0);
        for (&id, pending_op) in running {
            let done = (1.0 - self.flows.sharing.share_left(id, self.now)) * CHUNKS as f64;
            pending_op.show(&mut self.memory, (done as u64) << 32 | CHUNKS, 0);
        }
    }
}

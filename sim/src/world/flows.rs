//! Flow fidelity in the event loop: an operation starts when its last rank has arrived, and then
//! runs as one flow.

use std::collections::BTreeMap;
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
use crate::flow::{CACHED, Estimate, Terms};
use crate::memory::Memory;
use crate::network::LinkId;
use crate::timing::{Pricing, Wire};
use crate::{Time, flow};

/// In larger operations, what early ranks do before the last arrives is left out.
const MAX_STAGGERED_RANKS: usize = 256;
/// Head starts are rounded to this share of an operation's time, so that estimates can be reused.
const STAGGER_STEP: f64 = 0.01;

/// A communicator's address, and for a transfer its sender and receiver.
type Channel = (usize, Option<(Rank, Rank)>);

/// All that an estimate depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Case {
    /// The routine's address.
    routine: usize,
    pair: Option<(Rank, Rank)>,
    falls_back: bool,
    lanes: u32,
    /// For each rank, the nanoseconds by which it came before the last; or empty.
    head_starts: Vec<u32>,
}

struct Arrival {
    seat: Arc<DevComm>,
    stream: usize,
    tag: u64,
    at: Time,
    /// Its first channel's progress record, which stands for all.
    record: Option<Address>,
}

/// An operation that some ranks have reached.
struct Gathering {
    job: Work,
    since: Time,
    arrivals: Vec<Arrival>,
    all_exposed: bool,
}

impl Gathering {
    fn absentee(&self, pair: Option<(Rank, Rank)>) -> Option<Rank> {
        let present: FxHashSet<_> = self.arrivals.iter().map(|each| each.seat.rank).collect();
        members(&self.arrivals[0].seat, pair).find(|rank| !present.contains(rank))
    }

    fn show(&self, memory: &mut Memory, tiles: u64, wait: u64) {
        let [kind, count] = self.job.execution_plan.operation.signature();
        for (record, tag) in self.arrivals.iter().filter_map(|each| Some((each.record?, each.tag)))
        {
            let words = (record..).step_by(8).zip([kind, count, tag, tiles, wait]);
            words.for_each(|(at, word)| memory.set_word(at, word));
        }
    }

    fn show_waiting(&self, memory: &mut Memory, pair: Option<(Rank, Rank)>) {
        let wait = self.absentee(pair).map(|rank| progress::wait_word(Awaited::Handshake, rank));
        self.show(memory, 0, wait.unwrap_or(0));
    }
}

#[derive(Default)]
pub struct Flows {
    /// By the order in which they began, which keeps sweeps deterministic.
    gatherings: BTreeMap<u64, (Channel, Gathering)>,
    open: FxHashMap<Channel, u64>,
    running: FxHashMap<u64, Gathering>,
    estimates: FxHashMap<Case, (Arc<ExecutionPlan>, Arc<Estimate>)>,
    sharing: Sharing,
    begun: u64,
}

impl Flows {
    pub fn waiting(&self) -> usize {
        self.gatherings.len()
    }
}

/// The sender and the receiver, which for a local copy are the same; `None` for a collective.
fn pair(seat: &DevComm, job: &Work) -> Option<(Rank, Rank)> {
    match job.execution_plan.pad_set {
        PadSet::Send => Some((seat.rank, job.partner)),
        PadSet::Receive => Some((job.partner, seat.rank)),
        PadSet::Collective => (job.execution_plan.operation.collective == Collective::SendRecv)
            .then_some((seat.rank, seat.rank)),
    }
}

fn members(seat: &DevComm, pair: Option<(Rank, Rank)>) -> Box<dyn ExactSizeIterator<Item = Rank>> {
    match pair {
        None => Box::new(0..seat.layout.ranks),
        Some((from, to)) => Box::new([from, to].into_iter().take(if from == to { 1 } else { 2 })),
    }
}

impl World {
    pub(super) fn start_flows(&mut self, stream: usize, held: &OwnedWorkBatch) {
        let launch = held.as_batch();
        let seat = launch.dev_comm;
        self.streams[stream].running = launch.works.len();
        for job in launch.works {
            let row = seat.layout.first_row(job.execution_plan.pad_set);
            let record =
                seat.peers.first().map(|_| seat.own().comm_buffer + seat.layout.record(row));
            let arrival =
                Arrival { seat: seat.clone(), stream, tag: launch.tag, at: self.now, record };
            if !seat.peers.is_empty() && self.memory.word(seat.own().status + status::FAILURE) != 0
            {
                self.part_finished(stream);
                continue;
            }
            let (flows, channel) =
                (&mut self.flows, (Arc::as_ptr(&seat.comm_topology) as usize, pair(seat, job)));
            let id = *flows.open.entry(channel).or_insert_with(|| {
                flows.begun += 1;
                flows.begun
            });
            let fresh = || {
                (
                    channel,
                    Gathering {
                        job: job.clone(),
                        since: self.now,
                        arrivals: Vec::new(),
                        all_exposed: true,
                    },
                )
            };
            let (_, gathering) = flows.gatherings.entry(id).or_insert_with(fresh);
            gathering.all_exposed &= job.peer_accessible;
            gathering.arrivals.push(arrival);
            let (first, signatures) = (
                gathering.arrivals[0].seat.clone(),
                [&gathering.job, job].map(|job| job.execution_plan.operation.signature()),
            );
            if signatures[0] != signatures[1] {
                (first.own().status + status::SIGNATURES..)
                    .step_by(8)
                    .zip(signatures.concat())
                    .for_each(|(at, word)| self.memory.set_word(at, word));
                self.fail_gathering(
                    id,
                    Failure { cause: Cause::Mismatch, culprit: seat.rank, reporter: first.rank },
                );
            } else if gathering.arrivals.len() == members(seat, channel.1).len() {
                self.launch_flow(id, launch.blocks_for(job, self.lanes_of(stream)));
            } else if let Some(limit) = seat.timeout {
                self.next_deadline = self.next_deadline.min(gathering.since + limit.as_secs_f64());
            }
        }
    }

    fn take_gathering(&mut self, id: u64) -> Option<(Channel, Gathering)> {
        self.flows
            .gatherings
            .remove(&id)
            .inspect(|(channel, _)| _ = self.flows.open.remove(channel))
    }

    fn fail_gathering(&mut self, id: u64, failure: Failure) {
        let Some(((_, pair), gathering)) = self.take_gathering(id) else { return };
        gathering.show_waiting(&mut self.memory, pair);
        for Arrival { seat, stream, tag, .. } in gathering.arrivals {
            self.memory.set_word(seat.own().status + status::TAG, tag);
            self.memory.set_word(seat.own().status + status::FAILURE, failure.word());
            self.part_finished(stream);
        }
    }

    /// Fails the operations whose absent ranks have failed, left or missed the deadline.
    pub(super) fn sweep_gatherings(&mut self) {
        let mut failures = Vec::new();
        for (&id, ((_, pair), gathering)) in &self.flows.gatherings {
            let seat = &gathering.arrivals[0].seat;
            let words = members(seat, *pair).flat_map(|rank| {
                [status::FAILURE, status::REQUEST]
                    .map(|word| seat.peers[rank as usize].status + word)
            });
            let declared =
                words.into_iter().find_map(|word| Failure::from_word(self.memory.word(word)));
            let culprit = gathering.absentee(*pair).unwrap_or(seat.rank);
            let deadline =
                seat.timeout.map_or(Time::INFINITY, |limit| gathering.since + limit.as_secs_f64());
            match declared.or((self.now >= deadline).then_some(Failure {
                cause: Cause::Timeout,
                culprit,
                reporter: seat.rank,
            })) {
                Some(failure) => failures.push((id, failure)),
                None => self.next_deadline = self.next_deadline.min(deadline),
            }
        }
        failures.into_iter().for_each(|(id, failure)| self.fail_gathering(id, failure));
    }

    fn launch_flow(&mut self, id: u64, lanes: u32) {
        let Some(((_, pair), gathering)) = self.take_gathering(id) else { return };
        let (routine, seat) =
            (gathering.job.execution_plan.clone(), gathering.arrivals[0].seat.clone());
        let falls_back = routine.fallback.is_some() && !gathering.all_exposed;
        let address = Arc::as_ptr(&routine) as usize;
        let mut case = Case { routine: address, pair, falls_back, lanes, head_starts: Vec::new() };
        let mut estimate = self.cached_estimate(&seat, &routine, &case);
        let (step, ranks) = (STAGGER_STEP * estimate.time, gathering.arrivals.len());
        if pair.is_none() && ranks <= MAX_STAGGERED_RANKS && self.now - gathering.since > step {
            case.head_starts = vec![0; ranks];
            for arrival in &gathering.arrivals {
                let early = (self.now - arrival.at).min(estimate.time);
                case.head_starts[arrival.seat.rank as usize] =
                    ((early / step).round() * step * 1e9) as u32;
            }
            estimate = self.cached_estimate(&seat, &routine, &case);
        }
        self.note_usage(
            gathering.arrivals[0].tag,
            estimate.channel_time,
            estimate.loads.iter().zip(&estimate.carrying).map(|(load, &seconds)| (load.0, seconds)),
        );

        let (first, uses) =
            (&gathering.arrivals[0], |link| estimate.loads.iter().any(|load| load.0 == link));
        let link_up = self.meet_outages(first.tag, uses);
        self.flows.running.insert(id, gathering);
        self.disturb(|sharing, now| {
            sharing.start(id, estimate, now);
            sharing.hold(id, now, link_up);
        });
    }

    fn cached_estimate(
        &mut self,
        seat: &DevComm,
        routine: &Arc<ExecutionPlan>,
        case: &Case,
    ) -> Arc<Estimate> {
        if let Some((_, known)) = self.flows.estimates.get(case) {
            return known.clone();
        }
        if self.flows.estimates.len() >= CACHED {
            self.flows.estimates.clear();
        }
        let estimate = Arc::new(self.estimate(seat, routine, case));
        self.flows.estimates.insert(case.clone(), (routine.clone(), estimate.clone()));
        estimate
    }

    fn estimate(&self, seat: &DevComm, routine: &ExecutionPlan, case: &Case) -> Estimate {
        let Case { pair, falls_back, lanes, ref head_starts, .. } = *case;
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
                operation: routine.operation,
                role,
                rank,
                comm_topology: &seat.comm_topology,
                layout: &seat.layout,
            };
            let ExecutionPlan { plan, fallback, .. } =
                Arc::into_inner(self.policy.execution_plan(&call))
                    .expect("only `SharedRoutines` shares");
            (fallback.filter(|_| falls_back).unwrap_or(plan), partner)
        };
        let pricing = Pricing { fabric: &self.network, seat, wire: Wire::of(routine, seat) };
        let period = seat.comm_topology.topology.ranks_per_node;
        flow::estimate(
            &pricing,
            members(seat, pair).map(plan),
            Terms { lanes, period, greetings: 1 + u32::from(falls_back), arrivals: &arrivals },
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
            self.flows
                .sharing
                .end(id)
                .into_iter()
                .for_each(|end| self.events.schedule(end, Event::FlowEnds(id)));
        }
    }

    /// An end that a change of pace has put off is ignored.
    pub(super) fn end_flow(&mut self, id: u64) {
        if self.flows.sharing.end(id).is_some_and(|end| end <= self.now) {
            self.flows.sharing.add_use(id, self.now, &mut self.links_busy);
            self.disturb(|sharing, _| sharing.stop(id));
            let Some(Gathering { job, arrivals, .. }) = self.flows.running.remove(&id) else {
                return;
            };
            for Arrival { stream, record, .. } in arrivals {
                if let Some(record) = record {
                    let moved = self.memory.word(record + progress::MOVED);
                    self.memory.set_word(
                        record + progress::MOVED,
                        moved.wrapping_add(job.execution_plan.plan.chunking.end),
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
        let Flows { gatherings, open, .. } = &mut self.flows;
        gatherings.retain(|_, (channel, gathering)| {
            gathering.arrivals.retain(|arrival| arrival.stream != stream);
            !gathering.arrivals.is_empty() || open.remove(channel).is_none()
        });
    }

    /// For how long each link has carried bytes, those of running flows too.
    pub fn link_use(&self) -> Vec<Time> {
        let mut busy = self.links_busy.clone();
        self.flows
            .running
            .keys()
            .for_each(|&id| self.flows.sharing.add_use(id, self.now, &mut busy));
        busy
    }

    /// Flows keep no progress records as they go, so this writes them.
    pub fn write_records(&mut self) {
        const TILES: u64 = 1000;
        for ((_, pair), gathering) in self.flows.gatherings.values() {
            gathering.show_waiting(&mut self.memory, *pair);
        }
        let mut running: Vec<_> = self.flows.running.iter().collect();
        running.sort_by_key(|flow| flow.0);
        for (&id, gathering) in running {
            let done = (1.0 - self.flows.sharing.share_left(id, self.now)) * TILES as f64;
            gathering.show(&mut self.memory, (done as u64) << 32 | TILES, 0);
        }
    }
}

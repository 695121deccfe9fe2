//! Fills the gaps in flight-recorder dumps, and finds the calls on which ranks disagree.
//!
//! A rank whose ring buffer has lost an entry is taken to have done what most others did. Only what
//! a dump shows counts as a divergence.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ringwright_telemetry::list_ranks;
use ringwright_telemetry::trace::Called;
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, Operation};

use super::dump::{Dump, Entry, Timestamp};
use crate::trace::{Call, CommIndex, Divergence, Event, Trace};

/// Every rank's entries for one of PyTorch's process groups.
pub struct ProcessGroup<'a> {
    /// Its group's name in the scenario.
    name: String,
    communicator: CommIndex,
    members: Vec<Rank>,
    /// By sequence number and world rank.
    collectives: BTreeMap<u64, BTreeMap<Rank, Vec<&'a Entry>>>,
    /// By sender and receiver, as ranks of the process group.
    transfers: BTreeMap<(Rank, Rank), Transfers<'a>>,
}

#[derive(Default)]
struct Transfers<'a> {
    sends: Vec<&'a Entry>,
    receives: Vec<&'a Entry>,
}

/// One end of the transfers between two ranks.
struct TransferEnd<'a> {
    rank: Rank,
    is_sender: bool,
    /// The other end, as a rank of the process group.
    peer: Rank,
    entries: &'a [&'a Entry],
}

/// The ranks that made the same call at one sequence number.
struct Variant {
    calls: Vec<Called>,
    ranks: Vec<Rank>,
}

struct TimedCall {
    time: Timestamp,
    ranks: Vec<Rank>,
    call: Call,
}

pub struct Reconciler<'a> {
    dumps: &'a BTreeMap<Rank, Dump>,
    /// The ranks that are known to have made no call that is unfinished.
    stopped: &'a BTreeSet<Rank>,
    calls: Vec<TimedCall>,
    notes: Vec<String>,
}

impl<'a> ProcessGroup<'a> {
    pub fn new(name: String, communicator: CommIndex, members: Vec<Rank>) -> Self {
        Self {
            name,
            communicator,
            members,
            collectives: BTreeMap::new(),
            transfers: BTreeMap::new(),
        }
    }

    pub fn has_member(&self, rank: Rank) -> bool {
        // Members are nearly always sorted, and this runs for every entry.
        self.members.binary_search(&rank).is_ok() || self.members.contains(&rank)
    }

    pub fn add(&mut self, rank: Rank, entry: &'a Entry) {
        let entries = match &entry.transfer {
            Some(transfer) => {
                let both = self.transfers.entry((transfer.from, transfer.to)).or_default();
                if transfer.is_send { &mut both.sends } else { &mut both.receives }
            }
            None => self.collectives.entry(entry.sequence).or_default().entry(rank).or_default(),
        };
        entries.push(entry);
    }
}

impl TransferEnd<'_> {
    fn is_waiting(&self) -> bool {
        self.entries.last().is_some_and(|entry| !entry.is_done())
    }
}

fn calls_of(entries: &[&Entry], ranks: u32) -> Vec<Called> {
    let call = |entry: &&Entry| {
        let blocks = entry.operation.collective.blocks(ranks);
        let count = entry.operation.count.div_ceil(blocks.into());
        Called { operation: Operation { count, ..entry.operation }, transfer: None }
    };
    entries.iter().map(call).collect()
}

/// What ranks must agree on. The sizes of some collectives may differ between them.
fn signature(called: &Called) -> Operation {
    match called.operation.collective {
        Collective::AllToAll | Collective::Gather | Collective::Scatter => {
            Operation { count: 0, ..called.operation }
        }
        _ => called.operation,
    }
}

/// The different calls at one sequence number, the commonest first.
fn variants(entries_by_rank: &BTreeMap<Rank, Vec<&Entry>>, ranks: u32) -> Vec<Variant> {
    let mut variants = Vec::<Variant>::new();
    for (&rank, entries) in entries_by_rank {
        let calls = calls_of(entries, ranks);
        let matches = |variant: &&mut Variant| {
            variant.calls.iter().map(signature).eq(calls.iter().map(signature))
        };
        let Some(variant) = variants.iter_mut().find(matches) else {
            variants.push(Variant { calls, ranks: vec![rank] });
            continue;
        };
        for (known, own) in variant.calls.iter_mut().zip(calls) {
            known.operation.count = known.operation.count.max(own.operation.count);
        }
        variant.ranks.push(rank);
    }
    variants.sort_by_key(|variant| Reverse(variant.ranks.len()));
    variants
}

impl<'a> Reconciler<'a> {
    pub fn new(dumps: &'a BTreeMap<Rank, Dump>, stopped: &'a BTreeSet<Rank>) -> Self {
        Self { dumps, stopped, calls: Vec::new(), notes: Vec::new() }
    }

    pub fn add_group(&mut self, group: &ProcessGroup) {
        self.add_collectives(group);
        for (&(from, to), transfers) in &group.transfers {
            let Some(&sender) = group.members.get(from as usize) else { continue };
            let Some(&receiver) = group.members.get(to as usize) else { continue };
            self.add_transfers(
                group,
                TransferEnd { rank: sender, is_sender: true, peer: to, entries: &transfers.sends },
                TransferEnd {
                    rank: receiver,
                    is_sender: false,
                    peer: from,
                    entries: &transfers.receives,
                },
            );
        }
    }

    /// Adds the calls to the trace in the order of their times, and returns the notes.
    pub fn finish(mut self, trace: &mut Trace) -> Vec<String> {
        // The job stopped at a diverging call, so nothing may follow one.
        self.calls.sort_by_key(|timed| (timed.call.divergence.is_some(), timed.time));
        trace.ranks = self.dumps.keys().map(|&rank| (rank, Vec::new())).collect();
        for TimedCall { ranks, call, .. } in self.calls {
            for rank in ranks {
                trace.push(rank, Event::Call(call.clone()));
            }
        }
        self.notes
    }

    fn add_call(&mut self, time: Timestamp, mut ranks: Vec<Rank>, call: Call) {
        // The aligner stands in for the ranks that have no dump.
        ranks.retain(|rank| self.dumps.contains_key(rank));
        self.calls.push(TimedCall { time, ranks, call });
    }

    fn add_collectives(&mut self, group: &ProcessGroup) {
        let name = &group.name;
        let mut seen = BTreeSet::<Rank>::new();
        let mut waiting = BTreeSet::<Rank>::new();
        for (&sequence, entries) in &group.collectives {
            let mut variants = variants(entries, group.members.len() as u32);
            let is_done = entries.values().flatten().any(|entry| entry.is_done());
            // A rank that waits in an earlier call has had no chance to make this one.
            let has_skipped = |rank: &Rank| {
                let would_show = |dump: &Dump| {
                    !dump.is_wrapped || seen.contains(rank) || self.stopped.contains(rank)
                };
                !is_done && !waiting.contains(rank) && self.dumps.get(rank).is_some_and(would_show)
            };
            let absent = group.members.iter().copied().filter(|rank| !entries.contains_key(rank));
            let (skipped, unknown): (Vec<_>, Vec<_>) = absent.partition(has_skipped);
            let odd: Vec<_> = variants[1..].iter().flat_map(|each| each.ranks.clone()).collect();
            let diverges = !odd.is_empty() || !skipped.is_empty();

            let call_name = format!("call {sequence} of `{name}`");
            if !odd.is_empty() {
                let odd = list_ranks(&odd);
                self.notes.push(format!("{odd} made another call than the others as {call_name}"));
            }
            if !skipped.is_empty() {
                self.notes.push(format!("{} never made {call_name}", list_ranks(&skipped)));
            }
            if !diverges && !is_done && waiting.is_empty() && !unknown.is_empty() {
                let unknown = list_ranks(&unknown);
                self.notes.push(format!(
                    "{call_name} had not finished, and nothing is known of it for {unknown}"
                ));
            }

            variants[0].ranks.extend(unknown);
            for (index, Variant { calls, ranks }) in variants.into_iter().enumerate() {
                let side = if index == 0 { Divergence::Majority } else { Divergence::Minority };
                let divergence = diverges.then_some(side);
                let time = entries[&ranks[0]][0].time;
                let call = Call { communicator: group.communicator, stream: 0, calls, divergence };
                self.add_call(time, ranks, call);
            }
            if diverges {
                return;
            }
            seen.extend(entries.keys());
            if !is_done {
                waiting.extend(entries.keys());
            }
        }
    }

    /// Takes the transfers from the end that has recorded more of them.
    fn add_transfers(&mut self, group: &ProcessGroup, sender: TransferEnd, receiver: TransferEnd) {
        let is_wrapped = |rank| self.dumps.get(&rank).is_some_and(|dump| dump.is_wrapped);
        let counts_compare = !is_wrapped(sender.rank) && !is_wrapped(receiver.rank);
        let has_more_sends = sender.entries.len() >= receiver.entries.len();
        let sender_leads = if counts_compare {
            has_more_sends
        } else {
            sender.is_waiting() || (!receiver.is_waiting() && has_more_sends)
        };
        let (leader, other) =
            if sender_leads { (&sender, &receiver) } else { (&receiver, &sender) };
        for (index, entry) in leader.entries.iter().enumerate() {
            let has_match =
                if counts_compare { index < other.entries.len() } else { other.is_waiting() };
            let is_unmatched =
                !entry.is_done() && !has_match && self.dumps.contains_key(&other.rank);
            let call_of = |end: &TransferEnd| Call {
                communicator: group.communicator,
                stream: 0,
                calls: vec![Called {
                    operation: entry.operation,
                    transfer: Some((end.is_sender, end.peer)),
                }],
                divergence: is_unmatched.then_some(Divergence::Minority),
            };
            self.add_call(entry.time, vec![leader.rank], call_of(leader));
            if is_unmatched {
                let verb = if other.is_sender { "sent" } else { "received" };
                self.notes.push(format!(
                    "rank {} never {verb} what rank {} waits for in `{}`",
                    other.rank, leader.rank, group.name
                ));
                return;
            }
            self.add_call(entry.time, vec![other.rank], call_of(other));
        }
    }
}

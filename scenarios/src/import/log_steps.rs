//! Steps from NCCL's logs. Logs lose lines, so the fullest rank's calls stand for every rank's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ringwright_telemetry::trace::Called;
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, Operation};

use super::Imported;
use super::log_facts::{Activity, Facts};
use super::log_records::{Call, Workers};
use crate::BadInput;
use crate::lines::refusal;
use crate::read::MAX_STREAMS;
use crate::transcript::fold::Folded;
use crate::transcript::words;

/// Sends and receives that follow each other on one communicator.
struct Exchange {
    seat: usize,
    stream: usize,
    /// The largest of them.
    operation: Operation,
    ends: BTreeSet<(bool, Rank)>,
}

struct Writer<'a> {
    own: &'a Activity,
    /// For each seat.
    names: Vec<String>,
    streams: Vec<String>,
    /// The last of each seat, for lines that have lost theirs.
    last_streams: BTreeMap<usize, usize>,
    exchange: Option<Exchange>,
    steps: Folded,
    notes: BTreeSet<String>,
}

/// The members of every worker's communicator of this number, by id and by their rank in it.
fn sets(facts: &Facts, number: usize, ranks: u32, world: u32) -> Vec<BTreeMap<u32, Rank>> {
    let mut sets = BTreeMap::<_, BTreeMap<_, _>>::new();
    for activity in facts.workers.values() {
        if let Some(seat) = activity.seats.get(number).filter(|seat| seat.ranks == ranks)
            && let (Some(id), Some(rank), Some(member)) =
                (&seat.id, seat.rank, activity.world_rank(world))
        {
            sets.entry(id).or_default().insert(rank, member);
        }
    }
    sets.into_values().collect()
}

impl Writer<'_> {
    fn make_group(&mut self, facts: &Facts, number: usize, world: u32) {
        let (ranks, name) = (self.own.seats[number].ranks, format!("group{number}"));
        if ranks == world && !self.names.iter().any(|name| name == "world") {
            return self.names.push("world".into());
        }
        let seen = sets(facts, number, ranks, world);
        let mut whole: Vec<Vec<_>> =
            seen.iter().map(|set| set.values().copied().collect()).collect();
        whole.sort();
        let is_known = !seen.is_empty()
            && seen.iter().all(|set| set.len() as u32 == ranks)
            && facts.workers.len() as u32 >= world;
        let apart = |set: &BTreeMap<u32, Rank>| {
            let ((first, low), (last, high)) = set.first_key_value().zip(set.last_key_value())?;
            high.checked_sub(*low)?.checked_div(last - first)
        };
        let stride = seen.iter().find_map(apart).filter(|&stride| {
            stride > 0 && u64::from(world).is_multiple_of(u64::from(stride) * u64::from(ranks))
        });
        if !is_known {
            if stride.is_none() && ranks > 1 && ranks < world {
                self.notes.insert(format!(
                    "the members of `{name}` are not given; neighbours are assumed"
                ));
            }
            let stride = stride.unwrap_or(1);
            let firsts = (0..world).filter(|rank| {
                (rank / stride).is_multiple_of(ranks) && rank + (ranks - 1) * stride < world
            });
            whole =
                firsts.map(|first| (0..ranks).map(|at| first + at * stride).collect()).collect();
        }
        self.steps.push(words::group(
            &name,
            &whole.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            world,
        ));
        self.names.push(name);
    }

    fn write(&mut self, operation: Operation, seat: usize, stream: usize) {
        let (call, ranks) = (Called { operation, transfer: None }, self.own.seats[seat].ranks);
        if operation.validate(ranks).is_ok() && !self.steps.is_full() {
            self.steps.push(words::calls(&[call], &self.names[seat], ranks, stream));
        }
    }

    fn end_exchange(&mut self) {
        let Some(Exchange { seat, stream, operation, ends }) = self.exchange.take() else { return };
        let peers = BTreeSet::from_iter(ends.iter().map(|end| end.1)).len();
        let collective = if peers > 2 { Collective::AllToAll } else { Collective::SendRecv };
        self.notes.insert(
            "sends and receives stand as `sendrecv`, or with more than two peers as `all_to_all`"
                .into(),
        );
        self.write(Operation { collective, ..operation }, seat, stream);
    }

    fn add(
        &mut self,
        Call { called: Called { operation, transfer }, communicator, stream, .. }: Call,
    ) {
        let Some(seat) = self.own.seat(communicator) else { return };
        if let Some(stream) = stream {
            let number = self
                .streams
                .iter()
                .position(|known| known == stream)
                .unwrap_or(self.streams.len())
                .min(MAX_STREAMS - 1);
            self.streams.extend((number == self.streams.len()).then(|| stream.into()));
            self.last_streams.insert(seat, number);
        }
        let stream = self.last_streams.get(&seat).copied().unwrap_or(0);
        let continues = |open: &Exchange| {
            open.seat == seat && transfer.is_some_and(|end| !open.ends.contains(&end))
        };
        if !self.exchange.as_ref().is_some_and(continues) {
            self.end_exchange();
        }
        let Some(end) = transfer else { return self.write(operation, seat, stream) };
        let open = self.exchange.get_or_insert(Exchange {
            seat,
            stream,
            operation,
            ends: BTreeSet::new(),
        });
        open.operation = std::cmp::max_by_key(open.operation, operation, Operation::block_bytes);
        open.ends.insert(end);
    }
}

pub fn import(files: &[PathBuf]) -> Result<Imported, BadInput> {
    let (mut workers, mut facts) = (Workers::default(), Facts::default());
    workers.read(files, |message| facts.add(message))?;
    let fullest = facts
        .workers
        .iter()
        .rev()
        .max_by_key(|(_, activity)| (activity.calls, activity.seats.len()));
    let Some(((&chosen, own), world)) = fullest.zip(facts.world()) else {
        let cause = "it names no communicator; it is neither a flight-recorder dump nor a log of \
                     NCCL_DEBUG=INFO with NCCL_DEBUG_SUBSYS=INIT,COLL";
        return Err(refusal(&files[0], cause));
    };
    let (names, streams, last_streams, exchange, steps, notes) = Default::default();
    let mut writer = Writer { own, names, streams, last_streams, exchange, steps, notes };
    (0..own.seats.len()).for_each(|number| writer.make_group(&facts, number, world));
    workers.read(files, |message| {
        let own = Some(&message).filter(|message| message.worker == Some(chosen));
        own.and_then(|message| message.call()).into_iter().for_each(|call| writer.add(call));
        Ok(())
    })?;
    writer.end_exchange();

    let (mut setting, worker) = (facts.setting(&workers, world), &workers.all[chosen]);
    let differ = facts.workers.values().any(|other| other.calls != own.calls && other.calls > 0);
    let notes = [
        (own.calls == 0).then(|| "the logs hold no call; add COLL to NCCL_DEBUG_SUBSYS".into()),
        differ.then(|| {
            format!(
                "ranks have logged different numbers of calls; all are given those of {}:{} [{}]",
                worker.host, worker.process, worker.device
            )
        }),
        writer.steps.is_full().then(|| "the job repeats too little, so only its start fits".into()),
    ];
    setting.notes.extend(notes.into_iter().flatten().chain(writer.notes));
    setting.with("NCCL's logs", writer.steps)
}

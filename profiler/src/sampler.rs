//! This process's communicators as a snapshot.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use indexmap::{IndexMap, IndexSet};
use parking_lot::Mutex;
use ringwright_telemetry::snapshot::{
    CallInfo, CallQueue, CallState, Channel, DeviceState, Group, Holder, Member, MemoryEntry,
    QueuedCall, RankState, Snapshot,
};
use ringwright_telemetry::{publisher, stragglers};

use ringwright_types::operation::Collective;

use crate::allocations::{self, Account};
use crate::calls::{Call, Shape};
use crate::communicators::{self, Identity, Listed};
use crate::{events, gpu, graphs, plugin};

const LAST_FINISHED: usize = 8;
const FIRST_UNFINISHED: usize = 64;
/// The shapes of a communicator's collectives whose times are reported.
const MOST_TIMED: usize = 4;
/// A line that has made this many like communicators has leaked those that it has stopped using.
const LEAK_COUNT: usize = 8;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
static LIBRARY: LazyLock<String> = LazyLock::new(gpu::library_name);

/// For each communicator, how long it had been busy at each of the last looks.
type BusyTimes = HashMap<Account, VecDeque<(Instant, u64)>>;

pub fn start() {
    LazyLock::force(&START);
    LazyLock::force(&LIBRARY);
    publisher::start(|_| plugin::guarded(snapshot).unwrap_or_default());
}

pub fn name_of(identity: &Identity) -> String {
    if identity.name.is_empty() {
        format!("comm {:06x}", identity.id >> 40)
    } else {
        identity.name.clone()
    }
}

/// NCCL cannot see that a program has dropped a communicator, so this goes by how they are used.
fn leaks(list: &[Listed]) -> Vec<bool> {
    let key = |identity: &Identity| (identity.origin, identity.ranks, identity.rank);
    let mut alike = HashMap::<_, Vec<usize>>::new();
    for (index, listed) in list.iter().enumerate().filter(|(_, listed)| !listed.is_destroyed) {
        alike.entry(key(&listed.identity)).or_default().push(index);
    }
    let mut leaks = vec![false; list.len()];
    for indices in alike.values().filter(|indices| indices.len() >= LEAK_COUNT) {
        let newest = &list[indices[indices.len() - 1]].identity;
        for &index in &indices[..indices.len() - 1] {
            leaks[index] = list[index].identity.communicator().calls.launch.load(Relaxed)
                <= newest.after_launch;
        }
    }
    leaks
}

/// The share of the last seconds in which its calls have run. There is none until it is that old.
fn busy_share(identity: &Identity, times: &mut BusyTimes) -> Option<f64> {
    let window = Duration::from_secs_f64(stragglers::WINDOW_US / 1e6);
    let looks = times.entry(identity.account).or_default();
    let busy = identity.communicator().calls.busy_nanoseconds.load(Relaxed);
    looks.push_back((Instant::now(), busy));
    while looks.get(1).is_some_and(|(at, _)| at.elapsed() >= window) {
        looks.pop_front();
    }
    let (since, before) = looks.front().filter(|(at, _)| at.elapsed() >= window)?;
    Some(busy.saturating_sub(*before) as f64 / since.elapsed().as_nanos() as f64)
}

#[derive(Default)]
struct Sampler {
    calls: IndexSet<CallInfo>,
}

impl Sampler {
    fn call(&mut self, identity: &Identity, shape: &Shape) -> usize {
        let operation = shape.operation();
        // NCCL moves these as bytes, whichever type the program has named.
        let arguments = match operation.collective {
            Collective::AllGather | Collective::Broadcast => {
                format!("{} bytes", operation.block_bytes())
            }
            _ => format!("{} × {}", operation.count, operation.data_type),
        };
        let root = if operation.collective.has_root() {
            format!(", root {}", operation.root)
        } else {
            String::new()
        };
        let name = shape
            .is_send()
            .map_or(operation.collective.name(), |is_send| if is_send { "send" } else { "recv" });
        let call = CallInfo {
            name: name.into(),
            bytes: shape.bytes(identity.ranks),
            algorithm: shape.method(),
            place: events::site_of(shape, identity.id).into(),
            arguments: arguments + &root,
        };
        self.calls.insert_full(call).0
    }

    /// The median time of each of the collectives that take longest together.
    fn times_us(&mut self, identity: &Identity, finished: &[Call]) -> Vec<(usize, f64)> {
        let mut times = BTreeMap::<Shape, Vec<u64>>::new();
        for call in
            finished.iter().filter(|call| call.nanoseconds > 0 && call.shape.is_send().is_none())
        {
            times.entry(call.shape).or_default().push(call.nanoseconds);
        }
        let mut times = Vec::from_iter(times);
        times.sort_by_key(|(_, each)| {
            std::cmp::Reverse(each.iter().map(|&time| u128::from(time)).sum::<u128>())
        });
        let median = |(shape, mut each): (Shape, Vec<u64>)| {
            each.sort_unstable();
            (self.call(identity, &shape), each[each.len() / 2] as f64 / 1e3)
        };
        times.into_iter().take(MOST_TIMED).map(median).collect()
    }

    fn member(
        &mut self,
        Listed { identity, is_destroyed, destroyed_after }: &Listed,
        rank: u32,
        busy: &mut BusyTimes,
    ) -> Member {
        let communicator = identity.communicator();
        // The count is read first, so that a call made meanwhile is not taken for finished.
        let issued = communicator.calls.collectives.load(Relaxed);
        let calls = communicator.calls.after(identity.after_call).into_iter();
        let (finished, mut unfinished): (Vec<_>, Vec<_>) =
            calls.partition(|call| call.state == CallState::Finished);
        // With launches still to come, the host's call has a later number than the next.
        if unfinished.is_empty() {
            unfinished.extend(communicator.calls.connecting());
        }
        // An abort leaves calls unfinished. They show why, until the job has recovered.
        let has_recovered =
            *is_destroyed && communicators::LAUNCHES.load(Relaxed) > *destroyed_after;
        unfinished.truncate(if has_recovered { 0 } else { FIRST_UNFINISHED });
        let unfinished = &unfinished;
        let mut channels = BTreeMap::new();
        for running in unfinished {
            for number in (0..u64::BITS).filter(|number| running.running >> number & 1 == 1) {
                let call = self.call(identity, &running.shape);
                channels.entry(number).or_insert(Channel {
                    number,
                    call,
                    share_done: 0.0,
                    moved_bytes: 0,
                    wait: None,
                });
            }
        }
        let listed =
            finished[finished.len().saturating_sub(LAST_FINISHED)..].iter().chain(unfinished);
        let queued = |call: &Call| QueuedCall {
            kind: call.kind,
            call: self.call(identity, &call.shape),
            order: call.launch,
            state: call.state,
            transfer_number: call.transfer_number,
        };
        let calls = listed.map(queued).collect();
        let undelivered = communicator.sends.iter().filter(|sends| {
            !has_recovered && sends.posted.load(Relaxed) > sends.delivered.load(Relaxed)
        });
        let queue = CallQueue {
            place: identity.rank,
            issued,
            calls,
            undelivered: undelivered.map(|sends| sends.peer.load(Relaxed)).collect(),
            delivered: communicator.sends.iter().map(|sends| sends.delivered.load(Relaxed)).sum(),
            transfers: communicator.calls.transfers(),
            may_run_ahead: communicator.calls.may_run_ahead.load(Relaxed),
            is_moving: false,
            busy_share: (!is_destroyed).then(|| busy_share(identity, busy)).flatten(),
            times_us: self.times_us(identity, &finished),
        };
        let moved_bytes = communicator.calls.moved_bytes.load(Relaxed);
        Member {
            rank,
            moved_bytes,
            channels: channels.into_values().collect(),
            queue: Some(Box::new(queue)),
        }
    }
}

/// A ledger for each device. `devices` has each communicator's.
fn ledgers(list: &[Listed], devices: &[usize], leaks: &[bool]) -> Vec<Vec<MemoryEntry>> {
    let owners: HashMap<_, _> =
        list.iter().enumerate().map(|(index, listed)| (listed.identity.account, index)).collect();
    let mut counts = BTreeMap::<_, u64>::new();
    for block in allocations::blocks() {
        let key = (
            owners.get(&block.account).copied(),
            block.is_for_connections,
            block.is_on_host,
            block.bytes,
        );
        *counts.entry(key).or_default() += 1;
    }
    let mut ledgers = vec![Vec::new(); devices.iter().max().map_or(0, |last| last + 1)];
    for ((owner, is_for_connections, on_host, bytes), blocks) in counts {
        let identity = owner.map(|index| &list[index].identity);
        // Those without a name share one, so that the leaks of one line add up.
        let name = identity.map_or("pools", |identity| {
            if identity.name.is_empty() { "communicator" } else { &identity.name }
        });
        let Some(ledger) = ledgers.get_mut(owner.map_or(0, |index| devices[index])) else {
            continue;
        };
        ledger.push(MemoryEntry {
            holder: if owner.is_some() { Holder::Communicator } else { Holder::Pool },
            number: owner.unwrap_or(0) as u32,
            name: name.into(),
            origin: identity.map_or("", |identity| identity.origin).into(),
            is_leaked: owner.is_some_and(|index| leaks[index]),
            purpose: if is_for_connections { "channels and connections" } else { "set-up" }.into(),
            on_host,
            blocks,
            bytes: bytes.saturating_mul(blocks),
        });
    }
    ledgers
}

fn snapshot() -> Snapshot {
    static BUSY: LazyLock<Mutex<BusyTimes>> = LazyLock::new(Mutex::default);
    let list = communicators::list();
    let ranks = communicators::world_ranks(&list);
    let leaks = leaks(&list);
    let mut busy = BUSY.lock();
    let mut earlier = std::mem::take(&mut *busy);
    busy.extend(list.iter().filter_map(|listed| earlier.remove_entry(&listed.identity.account)));
    let mut gpus = IndexSet::new();
    let devices =
        Vec::from_iter(list.iter().map(|listed| gpus.insert_full(&listed.identity.gpu).0));
    let mut sampler = Sampler::default();
    let mut groups = IndexMap::<u64, Group>::new();
    let mut rank_states = BTreeMap::new();
    for (index, listed) in list.iter().enumerate() {
        let identity = &listed.identity;
        let rank = ranks[index];
        rank_states.insert(
            rank,
            RankState { rank, device: devices[index] as u32, ..RankState::default() },
        );
        let group = groups.entry(identity.id).or_insert_with(|| Group {
            id: Some(format!("{:x}", identity.id)),
            name: name_of(identity).into(),
            origin: identity.origin.into(),
            ranks: identity.ranks,
            is_leaked: leaks[index],
            ..Group::default()
        });
        group.members.push(sampler.member(listed, rank, &mut busy));
    }
    let device = |(ledger, gpu): (usize, &Option<gpu::Gpu>)| DeviceState {
        id: Some((
            ringwright_os::machine::host_name(),
            gpu.as_ref().map_or_else(
                || format!("of process {}", std::process::id()),
                |gpu| gpu.bus_id.clone(),
            ),
        )),
        name: gpu.as_ref().map_or("", |gpu| &gpu.name).into(),
        capacity_bytes: gpu.as_ref().map_or(0, |gpu| gpu.memory_bytes),
        ledger,
        ..DeviceState::default()
    };
    Snapshot {
        library: LIBRARY.clone(),
        time_us: START.elapsed().as_secs_f64() * 1e6,
        devices: gpus.into_iter().enumerate().map(device).collect(),
        ledgers: ledgers(&list, &devices, &leaks),
        ranks: rank_states.into_values().collect(),
        groups: groups.into_values().collect(),
        calls: sampler.calls.into_iter().collect(),
        warnings: graphs::warning().into_iter().collect(),
        ..Snapshot::default()
    }
}

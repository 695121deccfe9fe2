//! A communicator's latest calls, in a ring that NCCL's threads write and the sampler reads.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

use ringwright_telemetry::snapshot::{CallKind, CallState};
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType, Operation};
use ringwright_types::units::MAX_BYTES;

/// About as many launches as a stream queues.
const RING: u64 = 1024;
/// Transfers are counted only with peers below this.
const COUNTED_PEERS: usize = 128;
const FUNCTIONS: [(&str, Collective); 10] = [
    ("Send", Collective::SendRecv),
    ("Recv", Collective::SendRecv),
    ("AllReduce", Collective::AllReduce),
    ("AllGather", Collective::AllGather),
    ("ReduceScatter", Collective::ReduceScatter),
    ("Broadcast", Collective::Broadcast),
    ("Reduce", Collective::Reduce),
    ("AlltoAll", Collective::AllToAll),
    ("Gather", Collective::Gather),
    ("Scatter", Collective::Scatter),
];
/// NCCL calls its unsigned bytes `Unknown`, so those stand for any other name.
const TYPES: [(&str, DataType); 12] = [
    ("ncclUint8", DataType::U8),
    ("ncclBfloat16", DataType::Bf16),
    ("ncclFloat32", DataType::F32),
    ("ncclInt8", DataType::I8),
    ("ncclFloat16", DataType::F16),
    ("ncclInt32", DataType::I32),
    ("ncclUint32", DataType::U32),
    ("ncclInt64", DataType::I64),
    ("ncclUint64", DataType::U64),
    ("ncclFloat64", DataType::F64),
    ("ncclFloat8e4m3", DataType::F8E4M3),
    ("ncclFloat8e5m2", DataType::F8E5M2),
];
const ALGORITHMS: [&str; 8] =
    ["", "RING", "TREE", "NVLS", "NVLS_TREE", "PAT", "COLLNET_DIRECT", "COLLNET_CHAIN"];
const PROTOCOLS: [&str; 4] = ["", "SIMPLE", "LL", "LL128"];

/// A call's arguments, with each name as its place in a table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    function: u8,
    data_type: u8,
    algorithm: u8,
    protocol: u8,
    /// The root of a collective, or the peer of a transfer.
    pub peer: Rank,
    count: u64,
}

fn place_in<'a>(names: impl IntoIterator<Item = &'a str>, name: &[u8]) -> Option<u8> {
    names
        .into_iter()
        .position(|known| known.as_bytes().eq_ignore_ascii_case(name))
        .map(|place| place as u8)
}

impl Shape {
    /// `None` for a function that is not known.
    pub fn new(function: &[u8], data_type: &[u8], count: u64, peer: i32) -> Option<Self> {
        Some(Self {
            function: place_in(FUNCTIONS.iter().map(|each| each.0), function)?,
            data_type: place_in(TYPES.iter().map(|each| each.0), data_type).unwrap_or(0),
            algorithm: 0,
            protocol: 0,
            peer: peer as Rank,
            count: count.min(MAX_BYTES / 8),
        })
    }

    pub fn with_method(self, algorithm: &[u8], protocol: &[u8]) -> Self {
        let algorithm = place_in(ALGORITHMS, algorithm).unwrap_or(0);
        Self { algorithm, protocol: place_in(PROTOCOLS, protocol).unwrap_or(0), ..self }
    }

    pub fn operation(&self) -> Operation {
        let collective = FUNCTIONS[usize::from(self.function)].1;
        Operation::new(collective, self.count, TYPES[usize::from(self.data_type)].1)
            .with_root(self.peer)
    }

    /// `None` for a collective.
    pub fn is_send(&self) -> Option<bool> {
        (self.function < 2).then_some(self.function == 0)
    }

    fn kind(&self, collective_number: u64) -> CallKind {
        match self.is_send() {
            None => CallKind::Collective(collective_number),
            Some(true) => CallKind::Send(self.peer),
            Some(false) => CallKind::Receive(self.peer),
        }
    }

    pub fn bytes(&self, ranks: u32) -> u64 {
        let operation = self.operation();
        operation.block_bytes().saturating_mul(operation.collective.blocks(ranks).into())
    }

    pub fn method(&self) -> String {
        let names =
            [ALGORITHMS[usize::from(self.algorithm)], PROTOCOLS[usize::from(self.protocol)]];
        Vec::from_iter(names.into_iter().filter(|name| !name.is_empty())).join(", ")
    }

    /// What the program's call and NCCL's task have in common. NCCL turns some counts into bytes.
    pub fn site_key(&self, communicator_id: u64) -> u64 {
        let key = self.operation().block_bytes() << 4 | u64::from(self.function);
        key.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ communicator_id
    }

    fn packed(&self) -> u64 {
        let codes =
            u32::from_le_bytes([self.function, self.data_type, self.algorithm, self.protocol]);
        u64::from(codes) << 32 | u64::from(self.peer)
    }

    fn unpacked(word: u64, count: u64) -> Self {
        let [function, data_type, algorithm, protocol] = ((word >> 32) as u32).to_le_bytes();
        Self { function, data_type, algorithm, protocol, peer: word as Rank, count }
    }
}

#[derive(Default)]
struct Slot {
    /// The call's number, from 1. It is 0 while the slot is being written.
    number: AtomicU64,
    shape: AtomicU64,
    count: AtomicU64,
    /// Its number among the collectives, or among like transfers with its peer. 0 if that is not counted.
    sequence: AtomicU64,
    launch: AtomicU64,
    channels: AtomicU32,
    started: AtomicU32,
    ended: AtomicU32,
    /// A bit for each of the first 64 channels that is running.
    running: AtomicU64,
    /// The GPU's times.
    first_start: AtomicU64,
    last_end: AtomicU64,
}

/// A copy of a slot.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: u64,
    pub shape: Shape,
    pub kind: CallKind,
    pub transfer_number: Option<u64>,
    pub launch: u64,
    pub state: CallState,
    pub running: u64,
    pub nanoseconds: u64,
}

#[derive(Default)]
pub struct Calls {
    /// A communicator that makes no call takes no ring.
    ring: OnceLock<Box<[Slot]>>,
    /// The number of the latest call. It counts on when the table's entry is reused.
    pub latest: AtomicU64,
    pub collectives: AtomicU64,
    /// The launch that is being enqueued, and the latest that the GPU has started.
    pub launch: AtomicU64,
    started_launch: AtomicU64,
    /// By peer, the sends and the receives so far.
    transfers: OnceLock<Box<[[AtomicU64; 2]]>>,
    /// Whether a call may show as finished before it is.
    pub may_run_ahead: AtomicBool,
    /// The packed shape and the count of the call in which the host is.
    connecting: [AtomicU64; 2],
    is_connecting: AtomicBool,
    pub moved_bytes: AtomicU64,
    /// For how long calls have run, and the GPU's time up to which that is counted.
    pub busy_nanoseconds: AtomicU64,
    busy_until: AtomicU64,
}

fn bit_of(channel: u8) -> u64 {
    1u64.checked_shl(channel.into()).unwrap_or(0)
}

impl Calls {
    fn slot(&self, number: u32) -> Option<&Slot> {
        let slot = &self.ring.get()?[(u64::from(number) % RING) as usize];
        (slot.number.load(Acquire) as u32 == number).then_some(slot)
    }

    fn state(&self, slot: &Slot) -> CallState {
        // A communicator's launches run in order. Some kernels report no channels, and end unseen.
        let is_overtaken = slot.launch.load(Relaxed) < self.started_launch.load(Relaxed);
        let ended = slot.ended.load(Relaxed);
        if is_overtaken || ended >= slot.channels.load(Relaxed) {
            CallState::Finished
        } else if ended < slot.started.load(Relaxed) {
            CallState::Running
        } else {
            CallState::Queued
        }
    }

    pub fn set_connecting(&self, shape: Option<Shape>) {
        if let Some(shape) = shape {
            self.connecting[0].store(shape.packed(), Relaxed);
            self.connecting[1].store(shape.count, Relaxed);
        }
        self.is_connecting.store(shape.is_some(), Release);
    }

    /// The call in which the host is, if NCCL has not launched it yet.
    pub fn connecting(&self) -> Option<Call> {
        self.is_connecting.load(Acquire).then_some(())?;
        let shape =
            Shape::unpacked(self.connecting[0].load(Relaxed), self.connecting[1].load(Relaxed));
        Some(Call {
            number: 0,
            shape,
            kind: shape.kind(self.collectives.load(Relaxed) + 1),
            transfer_number: None,
            launch: u64::MAX,
            state: CallState::Connecting,
            running: 0,
            nanoseconds: 0,
        })
    }

    pub fn start_launch(&self, launch: u64) {
        self.launch.store(launch, Relaxed);
        self.set_connecting(None);
    }

    fn count(&self, shape: &Shape) -> u64 {
        let counter = match shape.is_send() {
            None => Some(&self.collectives),
            Some(is_send) => {
                let all = self
                    .transfers
                    .get_or_init(|| (0..COUNTED_PEERS).map(|_| Default::default()).collect());
                all.get(shape.peer as usize).map(|both| &both[usize::from(!is_send)])
            }
        };
        counter.map_or(0, |counter| counter.fetch_add(1, Relaxed) + 1)
    }

    /// The sends and receives so far with each peer that has had any.
    pub fn transfers(&self) -> Vec<(Rank, [u64; 2])> {
        let all = self.transfers.get().into_iter().flatten();
        let counts = all.map(|both| both.each_ref().map(|count| count.load(Relaxed)));
        (0..).zip(counts).filter(|(_, counts)| *counts != [0, 0]).collect()
    }

    /// Returns the low bits of its number, unless its slot is still needed. With no channels to
    /// wait for, it counts as finished.
    pub fn add(&self, shape: Shape, channels: u8) -> Option<u32> {
        let ring = self.ring.get_or_init(|| (0..RING).map(|_| Slot::default()).collect());
        let number = self.latest.fetch_add(1, Relaxed) + 1;
        let sequence = self.count(&shape);
        let slot = &ring[(number % RING) as usize];
        // The older calls say more of a hang, unless this communicator's kernels report nothing.
        if self.state(slot) != CallState::Finished && self.busy_until.load(Relaxed) > 0 {
            self.may_run_ahead.store(true, Relaxed);
            return None;
        }
        slot.number.store(0, Relaxed);
        fence(Release);
        slot.shape.store(shape.packed(), Relaxed);
        slot.count.store(shape.count, Relaxed);
        slot.sequence.store(sequence, Relaxed);
        slot.launch.store(self.launch.load(Relaxed), Relaxed);
        slot.channels.store(channels.into(), Relaxed);
        slot.started.store(0, Relaxed);
        slot.ended.store(0, Relaxed);
        slot.running.store(0, Relaxed);
        slot.first_start.store(u64::MAX, Relaxed);
        slot.last_end.store(0, Relaxed);
        slot.number.store(number, Release);
        Some(number as u32)
    }

    pub fn start_channel(&self, number: u32, channel: u8, time: u64) -> Option<()> {
        let slot = self.slot(number)?;
        slot.first_start.fetch_min(time, Relaxed);
        slot.running.fetch_or(bit_of(channel), Relaxed);
        // A single channel may report too early.
        if slot.started.fetch_add(1, Relaxed) + 1 == slot.channels.load(Relaxed) {
            self.started_launch.fetch_max(slot.launch.load(Relaxed), Relaxed);
        }
        Some(())
    }

    pub fn end_channel(&self, number: u32, channel: u8, time: u64, ranks: u32) -> Option<()> {
        let slot = self.slot(number)?;
        slot.last_end.fetch_max(time, Relaxed);
        slot.running.fetch_and(!bit_of(channel), Relaxed);
        let counted_from =
            self.busy_until.fetch_max(time, Relaxed).max(slot.first_start.load(Relaxed));
        self.busy_nanoseconds.fetch_add(time.saturating_sub(counted_from), Relaxed);
        if slot.ended.fetch_add(1, Relaxed) + 1 == slot.channels.load(Relaxed) {
            let shape = Shape::unpacked(slot.shape.load(Relaxed), slot.count.load(Relaxed));
            self.moved_bytes.fetch_add(shape.bytes(ranks), Relaxed);
        }
        Some(())
    }

    /// The calls after the number `after` that the ring still has, in order.
    pub fn after(&self, after: u64) -> Vec<Call> {
        let read = |slot: &Slot| {
            let number = Some(slot.number.load(Acquire)).filter(|&number| number > after)?;
            let shape = Shape::unpacked(slot.shape.load(Relaxed), slot.count.load(Relaxed));
            let sequence = slot.sequence.load(Relaxed);
            let call = Call {
                number,
                shape,
                kind: shape.kind(sequence),
                transfer_number: shape.is_send().map(|_| sequence).filter(|&number| number > 0),
                launch: slot.launch.load(Relaxed),
                state: self.state(slot),
                running: slot.running.load(Relaxed),
                nanoseconds: slot
                    .last_end
                    .load(Relaxed)
                    .saturating_sub(slot.first_start.load(Relaxed)),
            };
            fence(Acquire);
            (slot.number.load(Relaxed) == number).then_some(call)
        };
        let ring = self.ring.get().filter(|_| self.latest.load(Relaxed) > after);
        let mut calls = Vec::from_iter(ring.into_iter().flatten().filter_map(read));
        calls.sort_unstable_by_key(|call| call.number);
        calls
    }

    /// For the next communicator in the same entry of the table.
    pub fn reset(&self) {
        for counter in
            [&self.collectives, &self.moved_bytes, &self.busy_nanoseconds, &self.busy_until]
        {
            counter.store(0, Relaxed);
        }
        for counter in self.transfers.get().into_iter().flatten().flatten() {
            counter.store(0, Relaxed);
        }
        self.may_run_ahead.store(false, Relaxed);
        self.set_connecting(None);
        self.started_launch.store(self.launch.load(Relaxed) + 1, Relaxed);
    }
}

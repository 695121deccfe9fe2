//! A communicator's latest calls, in a ring that NCCL's threads write and the sampler reads.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use ringwright_telemetry::snapshot::{CallKind, CallState};
use ringwright_types::Rank;
use ringwright_types::operation::{Collective, DataType, Operation};
use ringwright_types::units::MAX_BYTES;

/// About as many launches as a stream queues.
pub const RING: u64 = 1024;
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
    sequence: AtomicU64,
    launch: AtomicU64,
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
        match [slot.ended.load(Relaxed), slot.started.load(Relaxed)] {
            _ if is_overtaken => CallState::Finished,
            [_, 0] => CallState::Queued,
            [ended, started] if ended < started => CallState::Running,
            _ => CallState::Finished,
        }
    }

    /// Returns the low bits of its number, unless its slot is needed for a call that is running.
    pub fn add(&self, shape: Shape) -> Option<u32> {
        let ring = self.ring.get_or_init(|| (0..RING).map(|_| Slot::default()).collect());
        let number = self.latest.fetch_add(1, Relaxed) + 1;
        let step = u64::from(shape.is_send().is_none());
        let sequence = self.collectives.fetch_add(step, Relaxed) + step;
        let slot = &ring[(number % RING) as usize];
        if self.state(slot) == CallState::Running {
            return None;
        }
        slot.number.store(0, Relaxed);
        fence(Release);
        slot.shape.store(shape.packed(), Relaxed);
        slot.count.store(shape.count, Relaxed);
        slot.sequence.store(sequence, Relaxed);
        slot.launch.store(self.launch.load(Relaxed), Relaxed);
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
        if slot.started.fetch_add(1, Relaxed) == 0 {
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
        if slot.ended.fetch_add(1, Relaxed) == 0 {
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
            let call = Call {
                number,
                shape,
                kind: match shape.is_send() {
                    None => CallKind::Collective(slot.sequence.load(Relaxed)),
                    Some(true) => CallKind::Send(shape.peer),
                    Some(false) => CallKind::Receive(shape.peer),
                },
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
        self.started_launch.store(self.launch.load(Relaxed) + 1, Relaxed);
    }
}

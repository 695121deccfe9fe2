//! The kernels' arguments, as `kernels/abi.cuh` declares them.

use bytemuck::{Pod, Zeroable};
use ringwright_engine::protocol::MAX_FLAT_RANKS;
use ringwright_engine::tuner::MAX_LL_RANKS;

pub const THREADS: u32 = 512;
pub const LAUNCH_WORDS: usize = 496;
pub const NOWHERE: u32 = u32::MAX;
pub const NO_OPERAND: u32 = 0xff;
pub const MAX_FLAT_STEPS: usize = 4;
const PACKET_RANKS: usize = MAX_LL_RANKS as usize;

pub enum Storage {
    Input,
    Output,
    WindowSlot,
    SingleSlot,
    Flag,
}

pub enum FlatStorage {
    Unused,
    OwnInput,
    OwnOutput,
    PeerInput,
    PeerOutput,
    InwardSlot,
    OutwardSlot,
}

pub enum Kind {
    Reduce,
    Copy,
    Flags,
}

pub enum Scaling {
    Unscaled,
    Given,
    InMemory,
}

pub enum Mark {
    Completes = 1,
    EndsLoop = 2,
    EndsPhase = 4,
}

macro_rules! structures {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Pod, Zeroable)]
            pub struct $name { $(pub $field: $type),+ }
        )+

        /// Each structure's name, size and fields.
        #[cfg(test)]
        const STRUCTURES: &[(&str, usize, &[&str])] =
            &[$((stringify!($name), size_of::<$name>(), &[$(stringify!($field)),+])),+];
    };
}

structures! {
    Seat {
        arena: u64, status: u64, timeout: u64, tag: u64,
        sequences: u64, mailboxes: u64, inboxes: u64, slab: u64,
        rank: u32, ranks: u32, slab_units: u32, channels: u32, words: u32, one_device: u32,
    }
    Reduction { scale: u64, divisor: f64, data_type: u16, fold: u16, scales: u32 }
    Index { base: u32, start: u32, modulus: u32, per_round: i16, per_member: i16, form: u32 }
    Peers { rank: Index, count: u32 }
    Term { peers: Peers, at: Index, first: u32, per_tile: u32, storage: u16, flag: u16 }
    Step { part: Index, span: Index, rounds: u32, kind: u8, marks: u8, sources: u8, destinations: u8 }
    Program { greets: u16, steps: u16, needs_slab: u32 }
    Plan {
        chunk: u64, tiles: u64, part_stride: u64, tile_stride: u64, part_end: u64, end: u64,
        programs: [u16; 2], channels_per_stripe: u16, direct: u16,
    }
    Job {
        input: u64, output: u64, signature: [u64; 2], reduction: Reduction, plans: [Plan; 2],
        partner: u32, own_set: u16, peer_set: u16,
        first_block: u16, blocks: u16, channels: u16, has_fallback: u8, is_collective: u8,
    }
    Listing { kind: u8, completes: u8, sources: u8, destinations: u8, own_input: u32 }
    FlatOperand { storage: u8, position: u8, at: u8, part: u8 }
    FlatPeer { arena: u64, views: [u64; 2], operands: [FlatOperand; 2 * MAX_FLAT_STEPS] }
    Flat {
        steps: [u8; 2], needs_slab: [u8; 2], starts_with_fallback: u32, turns: u64,
        listings: [Listing; MAX_FLAT_STEPS], peers: [FlatPeer; MAX_FLAT_RANKS],
    }
    Launch { seat: Seat, words: [u64; LAUNCH_WORDS] }
    PacketPeer { arena: u64, push: u32, pull: u32 }
    Packets {
        seat: Seat, input: u64, output: u64, signature: [u64; 2], reduction: Reduction,
        chunk: u32, bytes: u32, channels: u32, folds: u32, peers: [PacketPeer; PACKET_RANKS],
    }
    Shift { desk: u64, status: u64, patience: u64, phase: u32, rank: u32 }
}

#[cfg(test)]
mod tests {
    use ringwright_engine::protocol::layout::{self, status};
    use ringwright_engine::protocol::{self, executor, progress, work_queue};
    use ringwright_engine::{plan, tuner};
    use ringwright_types::operation::DataType;

    use super::*;

    const HEADER: &str = include_str!("../../kernels/abi.cuh");

    #[test]
    fn the_header_has_the_engines_constants() {
        let expected = [
            ("ARENA_FAILURE", layout::FAILURE),
            ("ARENA_SLAB_LOCK", layout::SCRATCH_LOCK),
            ("ARENA_FINISHED_COUNT", layout::FINISHED_COUNT),
            ("ARENA_FINISHED_BITS", layout::FINISHED_BITS),
            ("ARENA_POOL", layout::POOL),
            ("ARENA_PEERS", layout::PEERS),
            ("PEER_BYTES", layout::PEER_BYTES),
            ("MAILBOX_BYTES", layout::SIGNAL_PAD_BYTES),
            ("MAILBOX_FLAGS", layout::SEMAPHORES),
            ("TAG_SHIFT", layout::TAG_SHIFT.into()),
            ("EXPOSED", layout::PEER_ACCESSIBLE),
            ("RETRACTED", layout::REVOKED),
            ("IN_POOL", layout::IN_POOL),
            ("POOL_UNIT", layout::POOL_UNIT),
            ("STATUS_FAILURE", status::FAILURE),
            ("STATUS_REQUEST", status::REQUEST),
            ("STATUS_TAG", status::TAG),
            ("STATUS_SIGNATURES", status::SIGNATURES),
            ("RECORD_TAG", progress::TAG),
            ("RECORD_WAIT", progress::WAIT),
            ("RECORD_MOVED", progress::MOVED),
            ("RECORD_TILES", progress::CHUNKS),
            ("RECORD_BYTES", progress::RECORD_BYTES),
            ("DESK_TICKET", work_queue::LAUNCH_ID),
            ("DESK_PHASE", work_queue::PHASE),
            ("DESK_PULSE", work_queue::HEARTBEAT),
            ("DESK_DESERTED", work_queue::TIMED_OUT),
            ("DESK_ORDERS", work_queue::ITEMS),
            ("DESK_FINISHED", work_queue::FINISHED),
            ("ORDER_HEAD", work_queue::ITEM_HEADER_WORDS),
            ("ORDER_BYTES", work_queue::ITEM_BYTES),
            ("ORDER_PHASE", work_queue::ITEM_PHASE),
            ("ORDER_SCALE_IN_MEMORY", work_queue::ITEM_SCALE_IN_MEMORY),
            ("RANK_BITS", protocol::Failure::RANK_BITS.into()),
            ("WINDOW", plan::PIPELINE_DEPTH),
            ("FAREWELL", executor::EXIT_BARRIER.into()),
            ("MAX_FAN", plan::MAX_FAN.into()),
            ("MAX_PACKET_RANKS", MAX_LL_RANKS.into()),
            ("INBOX_BYTES", tuner::LL_BUFFER_BYTES),
            ("THREADS", THREADS.into()),
            ("LAUNCH_WORDS", LAUNCH_WORDS as u64),
            ("NOWHERE", NOWHERE.into()),
            ("NO_OPERAND", NO_OPERAND.into()),
            ("OUTWARD", plan::Phase::Broadcast.data_ready(0).into()),
            ("MAX_FLAT_RANKS", MAX_FLAT_RANKS as u64),
            ("MAX_FLAT_STEPS", MAX_FLAT_STEPS as u64),
        ];
        let declared = HEADER.lines().filter(|line| line.starts_with("constexpr")).map(|line| {
            let words: Vec<_> = line.trim_end_matches(';').split(' ').collect();
            let value = words[4]
                .strip_prefix("0x")
                .map_or_else(|| words[4].parse(), |hex| u64::from_str_radix(hex, 16));
            (words[2], value.unwrap())
        });
        assert_eq!(declared.collect::<Vec<_>>(), expected);
        let types: Vec<_> = DataType::ALL.iter().map(|each| each.name().to_uppercase()).collect();
        assert!(HEADER.contains(&format!("enum DataType {{ {} }}", types.join(", "))));
    }

    #[test]
    fn the_header_has_the_same_structures() {
        for (name, size, fields) in STRUCTURES {
            assert!(
                HEADER.contains(&format!("sizeof({name}) == {size},")),
                "{name} is {size} bytes"
            );
            let body = HEADER
                .split(&format!("struct {name} {{"))
                .nth(1)
                .unwrap()
                .split("};")
                .next()
                .unwrap();
            let code =
                body.lines().filter_map(|line| line.split("//").next()?.trim().split_once(' '));
            let declared = code
                .flat_map(|(_, names)| names.split([',', ';']))
                .filter_map(|field| field.trim().split('[').next());
            assert_eq!(
                declared.filter(|field| !field.is_empty()).collect::<Vec<_>>(),
                *fields,
                "{name}"
            );
        }
    }
}

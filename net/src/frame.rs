//! What travels on a connection: two lengths, a frame, and the bytes of a put.

use std::io;
use std::io::Read;
use std::ops::Range;

use ringwright_engine::bootstrap::RoundId;
use ringwright_types::{Address, Error, Rank, Result};
use serde::{Deserialize, Serialize};

use crate::endpoint::{Endpoint, ProcessId};

const MAX_BYTES: u32 = 256 << 20;

/// A communicator's id, and which attempt of its set-up.
pub type Key = (u128, u64);

/// Frames to send, each with the process that it is for.
pub type Outgoing = Vec<(ProcessId, Frame)>;

/// What a rank's status block says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatusUpdate {
    pub rank: Rank,
    pub failure: u64,
    pub request: u64,
    pub participation: u64,
    pub signatures: [u64; 4],
    /// The text of a network error, which no word can hold.
    pub detail: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToRoot {
    /// The sender will post as this rank, so its death fails the first round.
    Reserve {
        id: u128,
        rank: Rank,
        ranks: u32,
    },
    Post {
        round_id: RoundId,
        rank: Rank,
        ranks: u32,
        message: Vec<u8>,
    },
    Withdraw {
        round_id: RoundId,
        rank: Rank,
    },
    /// With `if_missing`, only if the round still waits for that rank.
    Fail {
        round_id: RoundId,
        if_missing: Option<Rank>,
        error: Error,
    },
    /// The rank has given the set-up up.
    Abort {
        id: u128,
        rank: Rank,
    },
    /// The set-up needs no further round.
    Finish {
        id: u128,
    },
    WhoIsAbsent {
        round_id: RoundId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// A connection's first frame: who calls, and in which rounds it waits for the listener.
    Hello {
        endpoint: Endpoint,
        rounds: Vec<RoundId>,
    },
    /// The listener's answer to it.
    Accept(Result<(), String>),
    /// It only makes sure of a connection, or tries one.
    Ping,

    ToRoot(ToRoot),
    /// For one rank, or else for all of the process's.
    Answer {
        round_id: RoundId,
        rank: Option<Rank>,
        messages: Result<Vec<Vec<u8>>>,
    },
    Absent {
        round_id: RoundId,
        rank: Rank,
    },
    /// A rank gave the set-up up, though its last round may have completed.
    Aborted {
        id: u128,
        rank: Rank,
    },

    /// For the monitor to pass on, to all processes but those that have been told.
    Relay {
        key: Key,
        update: StatusUpdate,
        told: Vec<ProcessId>,
    },
    /// For the monitor: the rank touches nobody's memory any more.
    Gone {
        key: Key,
        rank: Rank,
    },
    /// Asks a process to be the monitor, since the earlier one is lost.
    Watch {
        key: Key,
    },
    /// The sender is now the monitor, and needs to be told everything again.
    Report {
        key: Key,
    },
    /// The sender has no rank of this communicator.
    Unknown {
        key: Key,
    },
    Dead {
        process: ProcessId,
    },
    /// All ranks have gone, so their memory can be freed.
    Released {
        key: Key,
    },

    Status {
        key: Key,
        update: StatusUpdate,
    },
    Put {
        key: Key,
        rank: Rank,
        address: Address,
        is_words: bool,
    },
}

/// Where a transport hands what arrives.
pub trait FrameSink: Sync {
    fn deliver(&'static self, from: ProcessId, frame: Frame, payload: &[u8]);

    /// Has `read` fill part of a rank's memory. Returns `None` if that memory takes no data.
    fn read_into(
        &self,
        to: (Key, Rank),
        range: Range<Address>,
        read: &dyn Fn(&mut [u8]) -> io::Result<usize>,
    ) -> Option<io::Result<usize>>;
}

/// The same frame for each of these processes, once.
pub fn to_each(processes: impl IntoIterator<Item = ProcessId>, frame: &Frame) -> Outgoing {
    let distinct = std::collections::BTreeSet::from_iter(processes);
    distinct.into_iter().map(|process| (process, frame.clone())).collect()
}

impl Frame {
    /// All that goes before a payload of this length.
    pub fn head(&self, payload: usize) -> Vec<u8> {
        let mut head = postcard::to_extend(self, vec![0; 8]).unwrap_or_else(|_| vec![0; 8]);
        let lengths = [head.len() as u32 - 8, payload as u32].map(u32::to_le_bytes);
        head[..8].copy_from_slice(lengths.as_flattened());
        head
    }

    /// The frame and the payload that fill `bytes`.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        postcard::take_from_bytes(bytes.get(8..)?).ok()
    }

    /// The frame at the start of `bytes` if it is all there, its payload's length, and what follows it.
    pub fn split(bytes: &[u8]) -> io::Result<Option<(Self, usize, &[u8])>> {
        let Some((lengths, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let [frame, payload] = lengths_in(*lengths)?;
        let Some((frame, rest)) = rest.split_at_checked(frame) else { return Ok(None) };
        Ok(Some((
            postcard::from_bytes(frame).map_err(|_| io::ErrorKind::InvalidData)?,
            payload,
            rest,
        )))
    }

    /// Waits for a frame that has no payload, and reads no further.
    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut lengths = [0; 8];
        from.read_exact(&mut lengths)?;
        let mut bytes = Vec::new();
        from.take(lengths_in(lengths)?[0] as u64).read_to_end(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}

/// Of a frame and of its payload.
fn lengths_in(bytes: [u8; 8]) -> io::Result<[usize; 2]> {
    let both = u64::from_le_bytes(bytes);
    let lengths = [both as u32, (both >> 32) as u32];
    let is_sane = lengths.iter().all(|&length| length <= MAX_BYTES);
    is_sane.then(|| lengths.map(|length| length as usize)).ok_or(io::ErrorKind::InvalidData.into())
}

//! What travels on a connection between two processes: frames, each of which follows its length.

use std::io;
use std::io::Read;

use ringwright_engine::bootstrap::RoundId;
use ringwright_types::{Error, Rank, Result};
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

/// What two proxies say of a link, outside it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LinkFrame {
    /// Asks for a link's receiving end. `caller` is the address of the sender's NIC with this number.
    Listen {
        from_proxy: u32,
        nic: usize,
        caller: Vec<u8>,
    },
    Listening {
        handles: Result<[Vec<u8>; 2]>,
    },
    /// All that the link has carried before its `Drain` record with this number has taken effect.
    Drained {
        number: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// A connection's first frame: who calls, and in which rounds it waits for the listener.
    Hello {
        endpoint: Endpoint,
        rounds: Vec<RoundId>,
    },
    /// The first frame of a socket that carries data, and no further frames.
    Attach {
        connection: u128,
    },
    /// The listener's answer to either.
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
    /// For one of the process's proxies. `link` is the number that the sending end has given it.
    Link {
        proxy: u32,
        link: u64,
        frame: LinkFrame,
    },
}

/// Where a connection hands what arrives.
pub trait FrameSink: Sync {
    fn deliver(&'static self, from: ProcessId, frame: Frame);
}

/// The same frame for each of these processes, once.
pub fn to_each(processes: impl IntoIterator<Item = ProcessId>, frame: &Frame) -> Outgoing {
    let distinct = std::collections::BTreeSet::from_iter(processes);
    distinct.into_iter().map(|process| (process, frame.clone())).collect()
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; 4]).unwrap_or_else(|_| vec![0; 4]);
        let length = bytes.len() as u32 - 4;
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        bytes
    }

    /// The frame at the start of `bytes` if it is all there, and what follows it.
    pub fn split(bytes: &[u8]) -> io::Result<Option<(Self, &[u8])>> {
        let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
        let Some((frame, rest)) = rest.split_at_checked(length_in(*length)?) else {
            return Ok(None);
        };
        Ok(Some((postcard::from_bytes(frame).map_err(|_| io::ErrorKind::InvalidData)?, rest)))
    }

    /// Waits for a frame, and reads no further.
    pub fn read(mut from: impl Read) -> io::Result<Self> {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut bytes = Vec::new();
        from.take(length_in(length)? as u64).read_to_end(&mut bytes)?;
        postcard::from_bytes(&bytes).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}

fn length_in(bytes: [u8; 4]) -> io::Result<usize> {
    let length = u32::from_le_bytes(bytes);
    if length > MAX_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    Ok(length as usize)
}

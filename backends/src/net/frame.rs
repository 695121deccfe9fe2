//! What travels on a connection: two lengths, a frame, and the bytes of a put.

use std::io::{self, Read};

use ringwright_engine::communicator::Meeting;
use ringwright_engine::{Address, Rank, Result};
use serde::{Deserialize, Serialize};

use super::endpoint::Endpoint;

const MAX_BYTES: u32 = 256 << 20;

/// A communicator's id, and which attempt of its set-up.
pub type Key = (u128, u64);

/// Words of a rank's status block.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct News {
    pub rank: Rank,
    pub request: u64,
    pub signatures: [u64; 4],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// A connection's first frame: who calls.
    Hello(Endpoint),
    /// Only makes sure of a connection.
    Present,

    Post {
        meeting: Meeting,
        rank: Rank,
        ranks: u32,
        message: Vec<u8>,
    },
    Withdraw {
        meeting: Meeting,
        rank: Rank,
    },
    Desert {
        id: u128,
        rank: Rank,
    },
    WhoIsAbsent {
        meeting: Meeting,
    },
    /// For the hub to pass on, to all processes but those that have been told.
    Announce {
        key: Key,
        news: News,
        told: Vec<u64>,
    },
    /// The rank touches nobody's memory any more.
    Gone {
        key: Key,
        rank: Rank,
    },

    /// For one rank, or else for all of the process's.
    Answer {
        meeting: Meeting,
        rank: Option<Rank>,
        messages: Result<Vec<Vec<u8>>>,
    },
    Absent {
        meeting: Meeting,
        rank: Rank,
    },
    News {
        key: Key,
        news: News,
    },
    Dead {
        process: u64,
    },
    Released {
        key: Key,
    },

    Put {
        key: Key,
        rank: Rank,
        address: Address,
        is_words: bool,
    },
}

impl Frame {
    /// These need be in order only among themselves.
    pub fn is_of_meeting(&self) -> bool {
        use Frame::{Absent, Answer, Desert, Post, WhoIsAbsent, Withdraw};
        matches!(
            self,
            Post { .. }
                | Withdraw { .. }
                | Desert { .. }
                | WhoIsAbsent { .. }
                | Answer { .. }
                | Absent { .. }
        )
    }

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

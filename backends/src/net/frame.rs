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

    /// Leaves the frame's payload in `buffer`, and returns its length there.
    pub fn read(from: &mut impl Read, buffer: &mut Vec<u8>) -> io::Result<(Self, usize)> {
        let mut lengths = [[0; 4]; 2];
        from.read_exact(lengths.as_flattened_mut())?;
        let [frame, payload] = lengths.map(|bytes| u32::from_le_bytes(bytes) as usize);
        if frame.max(payload) > MAX_BYTES as usize {
            return Err(io::ErrorKind::InvalidData.into());
        }
        buffer.resize(buffer.len().max(frame).max(payload), 0);
        from.read_exact(&mut buffer[..frame])?;
        let decoded =
            postcard::from_bytes(&buffer[..frame]).map_err(|_| io::ErrorKind::InvalidData)?;
        from.read_exact(&mut buffer[..payload]).map(|()| (decoded, payload))
    }
}

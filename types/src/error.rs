//! Every way in which a call can fail.

use std::time::Duration;

use crate::units::{Bytes, Span};
use crate::{Limit, Rank};

/// The result of a Ringwright call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Ranks are numbered within the communicator of the call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The arguments or settings make no sense. Nothing was enqueued.
    #[error("{0}")]
    Invalid(String),
    /// The backend's driver or device is not on this machine.
    #[error("{0}")]
    Unavailable(String),
    /// The driver refused a call.
    #[error("{0}")]
    Driver(String),
    /// The device has no room for an allocation.
    #[error("out of device memory: {} more does not fit", Bytes(*.requested))]
    OutOfMemory {
        /// Bytes asked for.
        requested: u64,
    },
    /// An allocation would take the library past its budget.
    #[error("{} more would exceed the library's memory budget of {}", Bytes(*.requested), Bytes(*.budget))]
    OverBudget {
        /// Bytes asked for.
        requested: u64,
        /// Bytes the library may hold on the device.
        budget: u64,
    },
    /// The machine has too little of something other than device memory.
    #[error("{}", .limit.shortage(*.requested, *.available))]
    Exhausted {
        /// What ran out.
        limit: Limit,
        /// How much was asked for.
        requested: u64,
        /// How much was left.
        available: u64,
    },
    /// Two ranks called different operations at the same point.
    #[error("ranks disagree: rank {rank} called {called} while rank {peer} called {peer_called}")]
    Mismatch {
        /// The rank that noticed.
        rank: Rank,
        /// Its call.
        called: String,
        /// The rank it disagrees with.
        peer: Rank,
        /// That rank's call.
        peer_called: String,
    },
    /// A rank did not turn up before the deadline.
    #[error("rank {waiter} gave up on rank {rank} after {}", Span(*.after))]
    Timeout {
        /// The rank that was waited for.
        rank: Rank,
        /// The rank that waited.
        waiter: Rank,
        /// The deadline.
        after: Duration,
    },
    /// A rank aborted the communicator.
    #[error("rank {rank} aborted the communicator")]
    Aborted {
        /// The rank that aborted.
        rank: Rank,
    },
    /// A rank destroyed its communicator while another still needed it.
    #[error("rank {rank} has left the communicator")]
    Left {
        /// The rank that left.
        rank: Rank,
    },
    /// A rank's process has ended.
    #[error("rank {rank} has died")]
    Died {
        /// The rank that died.
        rank: Rank,
    },
    /// Another rank could not set its side of the communicator up.
    #[error("rank {rank} could not join: {cause}")]
    PeerFailed {
        /// The rank that failed.
        rank: Rank,
        /// Its error.
        cause: Box<Error>,
    },
    /// The network between two ranks has failed, though both may be alive.
    #[error("rank {rank} cannot {}: {cause}", network_action(*.rank, *.peer))]
    Network {
        /// The rank that noticed.
        rank: Rank,
        /// The rank that it could not send to, or its own if it could not receive.
        peer: Rank,
        /// What the network said.
        cause: String,
    },
}

fn network_action(rank: Rank, peer: Rank) -> String {
    if rank == peer { "receive".into() } else { format!("reach rank {peer}") }
}

impl Error {
    /// The size of the allocation that failed, if this error is one.
    pub fn requested(&self) -> Option<u64> {
        match self {
            Self::OutOfMemory { requested } | Self::OverBudget { requested, .. } => {
                Some(*requested)
            }
            _ => None,
        }
    }

    /// Whether a smaller allocation might succeed.
    pub fn is_memory(&self) -> bool {
        match self {
            Self::PeerFailed { cause, .. } => cause.is_memory(),
            Self::Exhausted { limit, .. } => limit.is_bytes(),
            _ => self.requested().is_some(),
        }
    }

    /// The error with each rank in it mapped to another number.
    pub fn renumbered(mut self, number: impl Fn(Rank) -> Rank) -> Self {
        match &mut self {
            Self::Mismatch { rank, peer: other, .. }
            | Self::Network { rank, peer: other, .. }
            | Self::Timeout { rank, waiter: other, .. } => {
                *rank = number(*rank);
                *other = number(*other);
            }
            Self::Aborted { rank }
            | Self::Left { rank }
            | Self::Died { rank }
            | Self::PeerFailed { rank, .. } => *rank = number(*rank),
            _ => {}
        }
        self
    }

    /// The error itself, without the rank that passed it on.
    pub fn root(&self) -> &Self {
        if let Self::PeerFailed { cause, .. } = self { cause } else { self }
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}

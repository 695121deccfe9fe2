//! What the engine needs of whatever joins processes. `backends` has the sockets.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use super::Membership;
use super::fabric::Names;
use super::rendezvous::Meeting;
use crate::arena::Peer;
use crate::device::Device;
use crate::lane::Failure;
use crate::{Address, Rank, Result};

/// Carries set-up messages to one process, the hub, and all ranks' messages back.
pub trait Courier: Send + Sync {
    /// How others reach this process.
    fn address(&self) -> Vec<u8>;
    /// A courier whose hub is the process at `address`.
    fn towards(&self, address: &[u8]) -> Result<Arc<dyn Courier>>;
    fn post(&self, meeting: Meeting, seat: (Rank, u32), message: Vec<u8>) -> Box<dyn Parcel>;
    /// Fails the other ranks' set-ups of the communicator.
    fn desert(&self, id: u128, rank: Rank);
    /// Where the fabric reaches this process; empty if it has none and none is asked for.
    /// `position` is the rank's among those of its machine.
    fn open_fabric(&self, position: usize, is_asked_for: bool) -> Result<Vec<u8>>;
    /// Sends a message to each process, given by its address and its name in the fabric.
    fn try_fabric(&self, peers: &[(&[u8], &[u8])]) -> Delivery;
    fn connect(&self, terminal: Terminal) -> Result<Arc<dyn Network>>;
}

/// Says whether messages have arrived.
pub type Delivery = Box<dyn Fn() -> Result<bool> + Send + Sync>;

/// A message that has been posted. Dropping it before it is answered withdraws it.
pub trait Parcel: Send + Sync {
    /// Every rank's message, once all have posted.
    fn answer(&self) -> Result<Option<Arc<Vec<Vec<u8>>>>>;
    /// The first rank that had not posted when the hub was last asked.
    fn absentee(&self) -> Option<Rank>;
}

/// One rank's end of a communicator, for its network.
pub struct Terminal {
    pub id: u128,
    /// Tells the attempts of one set-up apart.
    pub attempt: u64,
    pub rank: Rank,
    pub members: Arc<Membership>,
    /// Set if the ranks have agreed on the fabric.
    pub fabric: Option<Names>,
    pub device: Arc<dyn Device>,
    /// Their status blocks are where news of them is written.
    pub peers: Arc<[Peer]>,
    /// The arena and the pool, if remote peers write to them.
    pub writable: Vec<Range<Address>>,
    /// The memory behind all of that. It is kept until every rank has dropped its network or died.
    pub memory: Arc<dyn Any + Send + Sync>,
}

/// Writes to one peer arrive in order, and before any later announcement. Nothing here waits.
pub trait Network: Debug + Send + Sync {
    fn name(&self) -> &'static str;
    /// The bytes may be held until the next words.
    fn put(&self, peer: Rank, address: Address, bytes: &[u8]);
    /// Each word is written atomically, the first one last.
    fn put_words(&self, peer: Rank, address: Address, words: &[u64]);
    /// Lends the calling thread, which waits for `peer`, to taking in what that has sent.
    fn attend(&self, peer: Rank);
    /// From when this returns, remote peers' `put`s are ignored.
    fn shut_out(&self);
    /// Tells all ranks what this one has declared, with the signatures in its status block.
    fn announce(&self, declared: Failure);
    /// Says that all ranks have agreed on this attempt.
    fn establish(&self);
}

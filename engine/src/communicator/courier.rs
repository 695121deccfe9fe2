//! What the engine needs of whatever joins processes. `backends` has the sockets.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use super::Membership;
use super::fabric::Names;
use super::rendezvous::Meeting;
use crate::arena::{Layout, Peer};
use crate::device::Device;
use crate::{Address, Error, Rank, Result};

/// Carries set-up messages to one process, the hub, and all ranks' messages back.
pub trait Courier: Send + Sync {
    /// How others reach this process.
    fn address(&self) -> Vec<u8>;
    /// A courier whose hub is the process at `address`, which has the first rank of its meetings.
    fn towards(&self, address: &[u8]) -> Result<Arc<dyn Courier>>;
    /// Tells the hub which rank of a new communicator this process will post as.
    fn reserve(&self, id: u128, rank: Rank, ranks: u32);
    fn post(&self, meeting: Meeting, seat: (Rank, u32), message: Vec<u8>) -> Box<dyn Parcel>;
    /// Ends a meeting with `error`. With `if_absent`, only if it still waits for that rank.
    fn fail(&self, meeting: Meeting, if_absent: Option<Rank>, error: Error);
    /// Fails the other ranks' set-ups of the communicator, once they are past the first round.
    fn desert(&self, id: u128, rank: Rank);
    /// Says that the communicator's set-up needs no further round.
    fn finish(&self, id: u128);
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
    pub layout: Layout,
    /// Set if the ranks have agreed on the fabric.
    pub fabric: Option<Names>,
    pub device: Arc<dyn Device>,
    /// Their status blocks are where news of them is written.
    pub peers: Arc<[Peer]>,
    /// The arena, which remote peers write to.
    pub arena: Range<Address>,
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
    /// Lets remote peers write to this range as well as to the arena, and to no earlier one.
    fn set_pool(&self, pool: Range<Address>);
    /// From when this returns, remote peers' `put`s are ignored.
    fn shut_out(&self);
    /// Tells all ranks what this one's status block now says.
    fn announce(&self);
    /// The error behind a failure whose cause is the network.
    fn error(&self) -> Option<String>;
    /// Says that other ranks may be using this attempt, so that its memory must outlast them.
    fn establish(&self);
}

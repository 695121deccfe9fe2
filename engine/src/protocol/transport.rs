//! The data plane between ranks that share no memory. The `net` crate implements it.

use std::fmt::Debug;
use std::ops::Range;

use ringwright_types::{Address, Rank};

/// One rank's one-sided writes to the other ranks of a communicator.
///
/// Writes to one peer arrive in order, and before any later [`Self::broadcast_status`]. The peer
/// checks each address against the memory that it has opened. No method waits.
pub trait NetTransport: Debug + Send + Sync {
    fn name(&self) -> &'static str;

    /// The bytes may be held back until the next [`Self::put_words`] to that peer.
    fn put(&self, peer: Rank, address: Address, bytes: &[u8]);

    /// Each word is written atomically, and the first one last.
    fn put_words(&self, peer: Rank, address: Address, words: &[u64]);

    /// Takes in what `peer` has sent, on the calling thread, which is waiting for it anyway.
    fn progress(&self, peer: Rank);

    /// Lets remote peers write to this range as well as to the comm buffer, and to no earlier one.
    ///
    /// # Safety
    /// The range must be host memory that stays live until it is replaced, or for as long as the
    /// comm buffer does.
    #[allow(unsafe_code, reason = "the transport writes to the range")]
    unsafe fn set_pool(&self, pool: Range<Address>);

    /// From when this returns, remote peers' `put`s are ignored.
    fn revoke_access(&self);

    /// Tells all ranks what this one's status block now says.
    fn broadcast_status(&self);

    /// The error behind a failure whose cause is the network.
    fn error(&self) -> Option<String>;

    /// Says that other ranks may be using this endpoint, so that its memory must outlast them.
    fn establish(&self);
}

//! What the engine needs of a network to set up ranks in several processes. The `net` crate has it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use ringwright_types::{Address, Error, Rank, Result};

use super::round::{RankAndSize, RoundId};
use crate::hal::Device;
use crate::protocol::{CommLayout, CommTopology, NetTransport, PeerAddrs};

/// Carries each rank's message to one process, the root, and all ranks' messages back.
///
/// No method waits for another process, but for [`Self::reserve`].
pub trait Bootstrap: Send + Sync {
    /// How others reach this process.
    fn address(&self) -> Vec<u8>;

    /// A bootstrap whose root is the process at `address`, which has rank 0 of its rounds.
    fn rooted_at(&self, address: &[u8]) -> Result<Arc<dyn Bootstrap>>;

    /// Tells the root which rank of a new communicator this process will be.
    fn reserve(&self, comm: u128, member: RankAndSize);

    fn all_gather(
        &self,
        round: RoundId,
        member: RankAndSize,
        message: Vec<u8>,
    ) -> Box<dyn BootstrapRequest>;

    /// Ends a round with `error`. With `if_missing`, it does so only if it still waits for that rank.
    fn fail(&self, round: RoundId, if_missing: Option<Rank>, error: Error);

    /// Fails the other ranks' initialisations of the communicator, once they are past round 0.
    fn abort_init(&self, comm: u128, rank: Rank);

    /// Says that the communicator's initialisation needs no further round.
    fn finish(&self, comm: u128);

    /// Opens this process's libfabric endpoint, and returns its address. That is empty if there is
    /// no endpoint and none is asked for.
    fn open_ofi(&self, local_rank: usize, is_asked_for: bool) -> Result<Vec<u8>>;

    /// Sends a test message over libfabric to each process, which is given by its bootstrap address
    /// and its libfabric address.
    fn probe_ofi(&self, peers: &[(&[u8], &[u8])]) -> Completion;

    fn connect(&self, config: EndpointConfig) -> Result<Arc<dyn NetTransport>>;
}

/// Says whether test messages have arrived.
pub type Completion = Box<dyn Fn() -> Result<bool> + Send + Sync>;

/// Each rank's libfabric address.
pub type OfiAddresses = Arc<Vec<Vec<u8>>>;

/// One rank's part in a round. Dropping it before the round is complete withdraws its message.
pub trait BootstrapRequest: Send + Sync {
    /// Every rank's message, once all have sent one.
    fn poll(&self) -> Result<Option<Arc<Vec<Vec<u8>>>>>;

    /// The first rank that had sent none when the root was last asked.
    fn missing_rank(&self) -> Option<Rank>;
}

/// One rank's end of a communicator, as its transport needs it.
pub struct EndpointConfig {
    pub id: u128,
    /// It tells the attempts of one initialisation apart.
    pub attempt: u64,
    pub rank: Rank,
    pub comm_topology: Arc<CommTopology>,
    pub layout: CommLayout,
    /// They are set if the ranks have agreed on libfabric.
    pub ofi_addresses: Option<OfiAddresses>,
    pub device: Arc<dyn Device>,
    /// The transport writes what it learns of a remote peer to that one's status block.
    pub peers: Arc<[PeerAddrs]>,
    /// Remote peers write to it.
    pub comm_buffer: Range<Address>,
    /// The owner of all that memory. It is kept until every rank has dropped its transport or died.
    pub memory: Arc<dyn Any + Send + Sync>,
}

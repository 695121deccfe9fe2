//! What the engine needs of a network to set up ranks in several processes. The `net` crate has it.

use std::any::Any;
use std::sync::Arc;

use ringwright_types::{Error, Rank, Result};
use serde::{Deserialize, Serialize};

use super::round::{RankAndSize, RoundId};
use crate::hal::Device;
use crate::protocol::{CommLayout, CommTopology, NetTransport, PeerAddrs};
use crate::topology::{Location, NetworkCosts};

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

    /// Opens a device's nearest NICs, unless they are open. Returns `None` if the machine has none
    /// of that kind and none is asked for. TCP is always there.
    fn open_network(&self, request: &NetworkRequest) -> Result<Option<NetworkOffer>>;

    fn connect(&self, config: EndpointConfig) -> Result<Arc<dyn NetTransport>>;
}

/// The networks, in the order in which they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum NetworkKind {
    Plugin,
    Libfabric,
    Tcp,
}

impl NetworkKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plugin => "a net plugin",
            Self::Libfabric => "libfabric",
            Self::Tcp => "TCP",
        }
    }

    pub(crate) fn next(self) -> Option<Self> {
        match self {
            Self::Plugin => Some(Self::Libfabric),
            Self::Libfabric => Some(Self::Tcp),
            Self::Tcp => None,
        }
    }
}

pub struct NetworkRequest<'a> {
    pub kind: NetworkKind,
    /// Whether the settings name this kind.
    pub is_asked_for: bool,
    pub device: &'a Arc<dyn Device>,
    pub location: Location,
    /// NICs are dealt out by this number to devices that have no PCI address.
    pub local_rank: usize,
}

/// The network that a rank has opened.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NetworkOffer {
    pub kind: NetworkKind,
    /// Which of its process's proxies serves the rank.
    pub proxy: u32,
    /// The ranks of a node that have the same number share their NICs.
    pub nics: u64,
    pub costs: NetworkCosts,
    /// Whether the NICs claim to reach the device's memory.
    pub has_gpudirect: bool,
}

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
    /// Each rank's. It is empty without remote peers.
    pub offers: Arc<[NetworkOffer]>,
    pub device: Arc<dyn Device>,
    /// The transport writes what it learns of a remote peer to that one's status block.
    pub peers: Arc<[PeerAddrs]>,

    /// The owner of all that memory. It is kept until every rank has dropped its transport or died.
    pub memory: Arc<dyn Any + Send + Sync>,
}

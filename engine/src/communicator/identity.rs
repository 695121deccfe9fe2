//! Who is joining what.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::Rendezvous;
use crate::Rank;
use crate::context::Context;
use crate::ledger::Owner;

/// A rank's limits for one communicator. Ranks may differ, and the strictest then holds for all.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Options {
    /// The most thread blocks in a launch.
    pub max_blocks: u32,
    /// Whether GPUs may read and write each other's memory.
    pub allows_peer_access: bool,
    /// Whether processes that share a GPU are taken to run one at a time.
    pub is_time_sliced: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { max_blocks: u32::MAX, allows_peer_access: true, is_time_sliced: true }
    }
}

impl Options {
    pub(super) fn stricter_of(self, other: Self) -> Self {
        Self {
            max_blocks: self.max_blocks.min(other.max_blocks),
            allows_peer_access: self.allows_peer_access && other.allows_peer_access,
            is_time_sliced: self.is_time_sliced || other.is_time_sliced,
        }
    }
}

#[derive(Clone)]
pub struct Identity {
    pub context: Arc<Context>,
    pub rendezvous: Arc<Rendezvous>,
    pub id: u128,
    pub name: Arc<str>,
    /// Where in the program the communicator is made, in words; or empty.
    pub origin: Arc<str>,
    pub rank: Rank,
    pub ranks: u32,
    /// The number by which people know this rank, whichever communicator it is in.
    pub world_rank: Rank,
    pub options: Options,
}

impl Identity {
    pub(super) fn owner(&self) -> Owner {
        Owner::Communicator { id: self.id, name: self.name.clone() }
    }

    /// An id on which all ranks that pass the same `birth` agree.
    pub(super) fn child_id(&self, birth: impl Hash) -> u128 {
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (salt, self.id, &birth).hash(&mut hasher);
            u128::from(hasher.finish())
        };
        half(0) << 64 | half(1)
    }
}

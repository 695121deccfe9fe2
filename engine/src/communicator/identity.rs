//! Who is joining what.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::Rendezvous;
use crate::Rank;
use crate::context::Context;
use crate::ledger::Owner;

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

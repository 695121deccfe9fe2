//! What the simulator adds to a device's memory. A real device has none of it.

use crate::bootstrap::NetworkOffer;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringwright_types::{Limit, Result};

use super::Holdings;
use crate::protocol::{DevComm, MemoryKind, Work};

#[derive(Clone, Default)]
pub struct SimHooks {
    pub limits: Option<Arc<dyn ResourceLimits>>,
    pub memory_model: Option<Arc<dyn MemoryModel>>,
    /// The network that the ranks of different nodes have, in place of one that they agree on.
    pub network: Option<NetworkOffer>,
    /// What the device's oldest communicator holds, which later ones may share.
    pub oldest_holdings: Arc<Mutex<Weak<Mutex<Holdings>>>>,
}

/// The resources other than device memory that a simulated machine rations. A real machine
/// enforces its own.
pub trait ResourceLimits: Send + Sync {
    fn claim(&self, limit: Limit, amount: u64) -> Result<()>;
    fn release(&self, limit: Limit, amount: u64);
}

/// The allocations of a vendor's library. With a model, the engine's own buffers are off the ledger
/// and take none of the device's memory.
pub trait MemoryModel: Send + Sync {
    /// What a rank must hold from this point on.
    fn reservations(&self, dev_comm: &DevComm, point: AllocPoint) -> Vec<Reservation>;
}

/// The points at which a library may allocate.
#[derive(Clone, Copy)]
pub enum AllocPoint<'a> {
    Init,
    Launch { work: &'a Work, is_captured: bool },
}

/// Blocks of one size and purpose, which a communicator takes and keeps.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    /// A reservation whose key the communicator has seen is skipped.
    pub key: Option<u64>,
    /// Whether the device's first communicator holds it for all that follow.
    pub is_shared: bool,
    pub purpose: &'static str,
    pub kind: MemoryKind,
    pub block_bytes: u64,
    pub blocks: u64,
    /// How much of a limited resource each block also takes.
    pub claim: Option<(Limit, u64)>,
}

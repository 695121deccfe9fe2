//! The host memory through which a stepped communicator's lanes, which run on the host, give their
//! moves to the device. The GPU kernels repeat these constants.
//!
//! A launch is a post, then a fixed number of steps. Step `n` starts when the phase is `2n` or more,
//! and its workers carry out orders until the phase is above that. The last step lasts to the end.
//! Each worker polls a copy of the phase, since a GPU's reads of one word of the host's take turns.

use crate::plan::MAX_FAN;
use crate::units::KIB;

/// Which launch the stream has reached, or 0 once the host has seen that.
pub const TICKET: u64 = 0;
pub const PHASE: u64 = 8;
/// Changes for as long as the host looks after a launch.
pub const PULSE: u64 = 16;
/// Set by workers that have given up on the host.
pub const DESERTED: u64 = 24;
pub const ORDERS: u64 = 128;
/// The phase after a launch's last move.
pub const FINISHED: u64 = 1 << 20;

/// Bytes in a worker's outbox.
pub const OUTBOX_BYTES: u64 = 64 * KIB;
/// An order's words: the numbers of sources and destinations, or 0 once it is done; the bytes and
/// the source to scale; the scale; the divisor; the type and the fold. Its addresses follow.
pub const ORDER_HEAD: u64 = 5;
pub const ORDER_BYTES: u64 = 128 + 16 * MAX_FAN as u64;
/// Added to an order's type if its scale is the address of an element.
pub const ORDER_SCALE_IN_MEMORY: u64 = 1 << 16;
/// Where a worker's copy of the phase is, from its order.
pub const ORDER_PHASE: u64 = ORDER_BYTES - 8;

#[derive(Clone, Copy, Debug)]
pub struct Desk {
    pub workers: u32,
    /// Whether the device has other processes to run while this one waits.
    pub yields: bool,
    /// Whether each worker has an outbox for what goes over the network.
    pub sends: bool,
}

impl Desk {
    pub const fn order(worker: u32) -> u64 {
        ORDERS + ORDER_BYTES * worker as u64
    }

    pub fn outbox(&self, worker: u32) -> u64 {
        Self::order(self.workers) + OUTBOX_BYTES * u64::from(worker)
    }

    pub fn bytes(&self) -> u64 {
        self.outbox(if self.sends { self.workers } else { 0 })
    }
}

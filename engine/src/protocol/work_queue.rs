//! The work queue of host-driven execution: host memory through which executors on the host hand
//! their reduce-copies to workers on the device.
//!
//! A launch posts its id, and then runs a fixed number of bursts. Burst `n` starts when the phase is
//! `2n` or more, and its workers carry out work items until the phase is above that. Between bursts
//! the stream waits without occupying the device. The last burst lasts to the end of the launch.

use crate::plan::MAX_FAN;

/// Which launch the stream has reached, or 0 once the host has seen that.
pub const LAUNCH_ID: u64 = 0;
pub const PHASE: u64 = 8;
/// It changes for as long as the host drives a launch.
pub const HEARTBEAT: u64 = 16;
/// Workers set it when they have given up on the host.
pub const TIMED_OUT: u64 = 24;
/// Each worker has one work item from here on.
pub const ITEMS: u64 = 128;
/// The phase after a launch's last work item.
pub const FINISHED: u64 = 1 << 20;

/// A work item has a header, the addresses of its operands, and a copy of the phase.
pub const ITEM_BYTES: u64 = 128 + 16 * MAX_FAN as u64;
/// Where a work item has its worker's copy of the phase. Each worker polls its own, since a GPU's
/// reads of one word in host memory are serialised.
pub const ITEM_PHASE: u64 = ITEM_BYTES - 8;

#[derive(Clone, Copy, Debug)]
pub struct WorkQueueLayout {
    pub workers: u32,
}

impl WorkQueueLayout {
    pub const fn item(worker: u32) -> u64 {
        ITEMS + ITEM_BYTES * worker as u64
    }

    pub fn bytes(&self) -> u64 {
        Self::item(self.workers)
    }
}

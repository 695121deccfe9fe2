//! Keeping a stream's queue short enough that no launch waits inside the driver.
//!
//! A launch that waits there for room holds up other threads' calls. One of those may be the launch
//! that the queue's first kernel is waiting for.

use std::collections::VecDeque;

use cudarc::driver::sys;
use ringwright_os::Backoff;
use ringwright_types::Result;

use super::driver::{Driver, Event, call};

/// Commands are weighed by the room that they take, a small launch being 1.
pub const LARGE_LAUNCH: u32 = 4;
pub const GRAPH: u32 = 16;
const BETWEEN_MARKS: u32 = 64;
const MAX_MARKS: usize = 8;
pub const CAPACITY: u32 = BETWEEN_MARKS * MAX_MARKS as u32;

/// Events along a stream's queue. A context must be current while it is used or dropped.
pub struct LaunchThrottle {
    driver: Driver,
    since_mark: u32,
    marks: VecDeque<Event>,
}

impl LaunchThrottle {
    pub fn new(driver: Driver) -> Self {
        Self { driver, since_mark: 0, marks: VecDeque::new() }
    }

    /// Waits until the stream has room for a command of this weight.
    pub fn wait_for_room(&mut self, stream: sys::CUstream, weight: u32) -> Result<()> {
        self.since_mark += weight;
        if self.since_mark < BETWEEN_MARKS {
            return Ok(());
        }
        self.since_mark = 0;
        if self.driver.is_capturing(stream) {
            return Ok(());
        }
        if self.marks.len() < MAX_MARKS {
            self.marks.push_front(self.driver.new_event()?);
        }
        let oldest = self.marks[0];
        let mut backoff = Backoff::default();
        while !self.driver.has_passed(oldest)? {
            backoff.pause();
        }
        self.marks.rotate_left(1);
        call!(self.driver, cuEventRecord(oldest.0, stream))
    }
}

impl Drop for LaunchThrottle {
    fn drop(&mut self) {
        for mark in &self.marks {
            let _ = call!(self.driver, cuEventDestroy_v2(mark.0));
        }
    }
}

//! Keeping a stream's queue short enough that no launch waits inside the driver.
//!
//! A launch that waits there for room holds up other threads' calls. One of those may be the launch
//! that the queue's first kernel is waiting for.

use std::collections::VecDeque;

use cudarc::driver::sys::{self, CUresult};
use ringwright_engine::Result;

use super::driver::{self, Shared, call, fetch};
use crate::Backoff;

/// Commands are weighed by the room that they take, a small launch being 1.
pub const LARGE_LAUNCH: u32 = 4;
pub const GRAPH: u32 = 16;
const BETWEEN_MARKS: u32 = 64;
const MAX_MARKS: usize = 8;
pub const CAPACITY: u32 = BETWEEN_MARKS * MAX_MARKS as u32;

/// Events along a stream's queue. A context must be current while it is used or dropped.
#[derive(Default)]
pub struct Pace {
    since_mark: u32,
    marks: VecDeque<Shared<sys::CUevent_st>>,
}

impl Pace {
    /// Waits until the stream has room for a command of this weight.
    pub fn admit(&mut self, stream: sys::CUstream, weight: u32) -> Result<()> {
        self.since_mark += weight;
        if self.since_mark < BETWEEN_MARKS {
            return Ok(());
        }
        self.since_mark = 0;
        if super::is_capturing(stream) {
            return Ok(());
        }
        if self.marks.len() < MAX_MARKS {
            let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            self.marks.push_front(Shared(fetch!(cuEventCreate(flags))?));
        }
        let (oldest, mut backoff) = (self.marks[0].0, Backoff::default());
        loop {
            // SAFETY: the driver is loaded and the event is live.
            match unsafe { sys::cuEventQuery(oldest) } {
                CUresult::CUDA_ERROR_NOT_READY => backoff.pause(),
                status => break driver::check("a kernel", status)?,
            }
        }
        self.marks.rotate_left(1);
        call!(cuEventRecord(oldest, stream))
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        self.marks.iter().for_each(|mark| _ = call!(cuEventDestroy_v2(mark.0)));
    }
}

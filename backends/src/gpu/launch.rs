//! Putting a launch on a stream: fused, as one kernel, or as steps with stream waits between.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::sys::CUstreamWaitValue_flags;
use ringwright_engine::Result;
use ringwright_engine::desk::{self, Desk};
use ringwright_engine::device::{Device, StreamId};
use ringwright_engine::launch::Launch;

use super::driver::Driver;
use super::{Gpu, abi, cuda, encode, pace};
use crate::stepped::{self, Booking};

/// Beyond the communicator's deadline, which the host enforces while it runs.
const PATIENCE_WITH_HOST: Duration = Duration::from_secs(10);

impl Gpu {
    pub(super) fn launch_fused(&self, stream: StreamId, launch: &Launch) -> Result<()> {
        // Every stream may be running a kernel that waits for another, so all must fit at once.
        let sharing = launch.seat.members.topology.ranks_per_device;
        let streams = self.stream_count.load(Ordering::Relaxed).max(sharing);
        let lanes = self.info.resident_channels.unwrap_or(1) / streams;
        // A program's own streams are not counted, so a group of transfers leaves them room.
        let lanes = lanes.min(2 * launch.seat.layout.resources.channels.max(self.info.channels));
        if let Some(packets) = encode::packets(launch) {
            // Rows of whole wavefronts, so that no row's wait holds another up.
            let row = packets.chunk.div_ceil(8).next_multiple_of(64);
            let grid = (launch.lanes_for(&launch.jobs[0], lanes), row, packets.seat.ranks);
            return self.enqueue(stream, 1, |stream| {
                self.kernels.packets.launch(grid, stream, [&packets])
            });
        }
        let mut arguments = abi::Launch::zeroed();
        let blocks = encode::plans(launch, lanes, &mut arguments)?;
        self.enqueue(stream, pace::LARGE_LAUNCH, |stream| {
            self.kernels.plans.launch((blocks, abi::THREADS, 1), stream, [&arguments])
        })
    }

    pub(super) fn launch_steps(&self, stream: StreamId, launch: &Launch, desk: Desk) -> Result<()> {
        let seat = launch.seat;
        self.graphs.note_wait_for_processes();
        let patience =
            seat.timeout.map(|limit| limit.saturating_add(PATIENCE_WITH_HOST).as_nanos());
        let shift = abi::Shift {
            desk: seat.desk,
            status: seat.own().status,
            patience: patience.and_then(|time| time.try_into().ok()).unwrap_or(u64::MAX),
            phase: 0,
            rank: seat.rank,
        };
        self.enqueue_steps(
            stream,
            shift,
            desk.workers.min(launch.max_blocks),
            stepped::book(launch, self.is_capturing(stream), self.has_stream_waits())?,
        )
    }

    /// HIP's need a special kind of memory, and cannot be captured.
    pub(super) fn has_stream_waits(&self) -> bool {
        matches!(self.driver, Driver::Cuda)
    }

    pub(super) fn enqueue_steps(
        &self,
        stream: StreamId,
        first: abi::Shift,
        workers: u32,
        Booking { ticket, steps }: Booking,
    ) -> Result<()> {
        let at_least = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        let step = |phase| {
            self.enqueue(stream, 2, |stream| {
                match phase {
                    0 => self.kernels.post.launch((1, workers, 1), stream, [&first.desk, &ticket]),
                    _ => cuda::call!(cuStreamWaitValue32_v2(
                        stream,
                        first.desk + desk::PHASE,
                        phase,
                        at_least
                    )),
                }?;
                let shift = abi::Shift { phase, ..first };
                self.kernels.step.launch((workers, abi::THREADS, 1), stream, [&shift])
            })
        };
        (0..2 * steps).step_by(2).try_for_each(step)
    }
}

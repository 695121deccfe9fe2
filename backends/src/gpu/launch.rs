//! Putting a launch on a stream: fused, as one kernel, or as steps with stream waits between.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::sys::CUstreamWaitValue_flags;
use ringwright_engine::hal::{Graphs, StreamId};
use ringwright_engine::protocol::{WorkBatch, WorkQueueLayout, work_queue};
use ringwright_types::Result;

use super::driver::Driver;
use super::{Gpu, abi, cuda, encode, pace};
use crate::host_driven;
use crate::host_driven::Booking;

/// Beyond the communicator's deadline, which the host enforces while it runs.
const PATIENCE_WITH_HOST: Duration = Duration::from_secs(10);

impl Gpu {
    pub(super) fn launch_fused(&self, stream: StreamId, launch: &WorkBatch) -> Result<()> {
        // Every stream may be running a kernel that waits for another, so all must fit at once.
        let sharing = launch.dev_comm.comm_topology.topology.ranks_per_device;
        let streams = self.stream_count.load(Ordering::Relaxed).max(sharing);
        let lanes = self.info.resident_channels.unwrap_or(1) / streams;
        // A program's own streams are not counted, so a group of transfers leaves them room.
        let lanes =
            lanes.min(2 * launch.dev_comm.layout.resources.channels.max(self.info.channels));
        if let Some(packets) = encode::packets(launch) {
            // Rows of whole wavefronts, so that no row's wait holds another up.
            let row = packets.chunk.div_ceil(8).next_multiple_of(64);
            let grid = (launch.blocks_for(&launch.works[0], lanes), row, packets.seat.ranks);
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

    pub(super) fn launch_steps(
        &self,
        stream: StreamId,
        launch: &WorkBatch,
        desk: WorkQueueLayout,
    ) -> Result<()> {
        let seat = launch.dev_comm;
        self.graphs.note_wait_for_processes();
        let patience =
            seat.timeout.map(|limit| limit.saturating_add(PATIENCE_WITH_HOST).as_nanos());
        let shift = abi::Shift {
            desk: seat.work_queue,
            status: seat.own().status,
            patience: patience.and_then(|time| time.try_into().ok()).unwrap_or(u64::MAX),
            phase: 0,
            rank: seat.rank,
        };
        self.enqueue_steps(
            stream,
            shift,
            desk.workers.min(launch.max_blocks),
            host_driven::book(launch, self.is_capturing(stream), self.has_stream_waits())?,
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
                        first.desk + work_queue::PHASE,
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

//! Puts batches on a stream: as kernels, or as host-driven bursts with stream waits between.

use std::sync::atomic::Ordering;
use std::time::Duration;

use bytemuck::Zeroable;
use cudarc::driver::sys::CUstreamWaitValue_flags;
use ringwright_engine::hal::{Graphs, StreamId};
use ringwright_engine::protocol::{DevComm, PadSet, Work, WorkBatch, WorkQueueLayout, work_queue};
use ringwright_engine::tuner::{LL_BUFFER_BYTES, ll_row_threads};
use ringwright_types::Result;

use super::arguments::{self, Form};
use super::driver::Driver;
use super::kernels::Kernel;
use super::{Gpu, cuda, throttle};
use crate::host_driven::{self, Submission};
use crate::kernel_abi::{
    AwaitArgs, LlArgs, LlGroupArgs, MAX_AWAITED_PEERS, PlanArgs, THREADS, WorkerArgs,
};

/// Workers wait this much longer than the communicator's timeout, which a live host enforces.
const HOST_GRACE: Duration = Duration::from_secs(10);
/// The threads of AMD's wavefront, which is also a multiple of NVIDIA's warp.
const WAVEFRONT: u32 = 64;
/// A receive may wait long for its sender. One with more blocks than this starts only when the sender
/// has come, and has a single warp wait until then.
const MOST_WAITING_BLOCKS: u32 = 4;

impl Gpu {
    /// # Safety
    /// As for `Queue::launch_all`.
    pub(super) unsafe fn launch_in_kernels(
        &self,
        stream: StreamId,
        batches: &[WorkBatch],
    ) -> Result<()> {
        let kind = |batch: &WorkBatch| (Form::of(batch), batch.max_blocks);
        for alike in batches.chunk_by(|a, b| kind(a) == kind(b)) {
            let comm = alike[0].dev_comm;
            let form = Form::of(&alike[0]);
            let max_blocks = self.max_blocks(comm);
            for together in alike.chunks(form.batches_in_a_launch(comm)) {
                match form {
                    Form::Ll => self.launch_ll(stream, together, max_blocks)?,
                    Form::Multicast => self.launch_multicast(stream, &together[0], max_blocks)?,
                    Form::Flat => {
                        let mut args = PlanArgs::zeroed();
                        let blocks = arguments::flat_args(together, max_blocks, &mut args);
                        self.launch_plans(
                            self.kernels.plans.for_comm(comm),
                            stream,
                            &args,
                            blocks,
                        )?;
                    }
                    Form::Interpreted => {
                        self.launch_interpreter(stream, &together[0], max_blocks)?
                    }
                }
            }
        }
        Ok(())
    }

    fn max_blocks(&self, comm: &DevComm) -> u32 {
        // Every stream may be running a kernel that waits for another, so all must fit at once.
        let sharing = comm.comm_topology.topology.ranks_per_device;
        let streams = self.stream_count.load(Ordering::Relaxed).max(sharing);
        let share = self.info.resident_channels.unwrap_or(1) / streams;
        // A program's own streams are not counted, so a group of transfers leaves them room.
        share.min(2 * comm.layout.resources.channels.max(self.info.channels))
    }

    fn launch_ll(&self, stream: StreamId, batches: &[WorkBatch], max_blocks: u32) -> Result<()> {
        let grid_of = |batch: &WorkBatch, args: &LlArgs| {
            // Rows are whole wavefronts, so that no row's wait holds another up.
            let row = args.chunk_bytes.div_ceil(8).next_multiple_of(WAVEFRONT);
            let row = row.min(ll_row_threads(args.comm.ranks));
            (batch.blocks_for(&batch.works[0], max_blocks), row, args.comm.ranks)
        };
        let kernels = &self.kernels;
        if let [batch] = batches {
            let args = arguments::ll_args(batch);
            let kernel = match args.comm.net_buffer {
                0 if u64::from(args.chunk_bytes) > LL_BUFFER_BYTES => &kernels.wide_ll,
                0 => &kernels.ll,
                _ => &kernels.ll_with_network,
            };
            return self.enqueue(stream, 1, |stream| {
                kernel.for_comm(batch.dev_comm).launch(grid_of(batch, &args), stream, [&args])
            });
        }
        let mut args = LlGroupArgs { count: batches.len() as u64, ..Zeroable::zeroed() };
        let mut grid = (0, 0, 0);
        for (member, batch) in args.members.iter_mut().zip(batches) {
            *member = arguments::ll_args(batch);
            let (blocks, row, rows) = grid_of(batch, member);
            grid = (grid.0.max(blocks), grid.1.max(row), rows);
        }
        self.enqueue(stream, throttle::LARGE_LAUNCH, |stream| {
            kernels.ll_group.for_comm(batches[0].dev_comm).launch(grid, stream, [&args])
        })
    }

    fn launch_interpreter(
        &self,
        stream: StreamId,
        batch: &WorkBatch,
        max_blocks: u32,
    ) -> Result<()> {
        let (args, blocks) = arguments::interpreted_args(batch, max_blocks)?;
        // A send must not wait like this, or two ranks that exchange would wait for each other.
        let is_receive = |work: &Work| work.execution_plan.pad_set == PadSet::Receive;
        if blocks > MOST_WAITING_BLOCKS && batch.works.iter().all(is_receive) {
            let mut awaited = AwaitArgs {
                comm: args.comm,
                signature: batch.works[0].execution_plan.operation.signature(),
                count: batch.works.len() as u64,
                ..Zeroable::zeroed()
            };
            for (peer, work) in awaited.peers.iter_mut().zip(batch.works) {
                peer.rank = work.partner;
            }
            let grid = (1, MAX_AWAITED_PEERS as u32, 1);
            self.enqueue(stream, 1, |stream| {
                self.kernels.await_sender.launch(grid, stream, [&awaited])
            })?;
        }
        self.launch_plans(self.kernels.plans.for_comm(batch.dev_comm), stream, &args, blocks)
    }

    pub(super) fn launch_plans(
        &self,
        kernel: Kernel,
        stream: StreamId,
        args: &PlanArgs,
        blocks: u32,
    ) -> Result<()> {
        self.enqueue(stream, throttle::LARGE_LAUNCH, |stream| {
            kernel.launch((blocks, THREADS, 1), stream, [args])
        })
    }

    /// # Safety
    /// As for `Queue::launch`. `layout` is that of the batch's work queue.
    pub(super) unsafe fn launch_host_driven(
        &self,
        stream: StreamId,
        batch: &WorkBatch,
        layout: WorkQueueLayout,
    ) -> Result<()> {
        let comm = batch.dev_comm;
        self.graphs.note_wait_for_processes();
        let args = WorkerArgs {
            work_queue: comm.work_queue,
            status: comm.own().status,
            timeout_ns: arguments::timeout_ns(
                comm.timeout.map(|limit| limit.saturating_add(HOST_GRACE)),
            ),
            phase: 0,
            rank: comm.rank,
        };
        let is_captured = self.is_capturing(stream);
        // SAFETY: as the caller promises.
        let submission =
            unsafe { host_driven::submit(batch, layout, is_captured, self.has_stream_waits()) }?;
        self.enqueue_bursts(stream, args, layout.workers.min(batch.max_blocks), submission)
    }

    /// HIP's stream waits need a special kind of memory, and cannot be captured.
    pub(super) fn has_stream_waits(&self) -> bool {
        matches!(self.driver, Driver::Cuda)
    }

    pub(super) fn enqueue_bursts(
        &self,
        stream: StreamId,
        args: WorkerArgs,
        workers: u32,
        submission: Submission,
    ) -> Result<()> {
        let at_least = CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as u32;
        for burst in 0..submission.bursts {
            let phase = 2 * burst;
            self.enqueue(stream, 2, |stream| {
                if burst == 0 {
                    let parameters = [&args.work_queue, &submission.launch_id];
                    self.kernels.post_launch_id.launch((1, workers, 1), stream, parameters)?;
                } else {
                    let word = args.work_queue + work_queue::PHASE;
                    cuda::call!(cuStreamWaitValue32_v2(stream, word, phase, at_least))?;
                }
                let args = WorkerArgs { phase, ..args };
                self.kernels.work_items.launch((workers, THREADS, 1), stream, [&args])
            })?;
        }
        Ok(())
    }
}

//! Doing everything once while no kernel runs.
//!
//! The driver allocates at the first use of a kernel, a stream, an event or a graph, and may then
//! wait for all kernels while it keeps other threads out. With ranks that share a GPU, those kernels
//! may be waiting for one of those threads.

use std::time::Duration;

use bytemuck::Zeroable;
use ringwright_engine::hal::{Allocator, BenchOp, BenchOps, Graphs, Queue, StreamId};
use ringwright_engine::protocol::{WorkQueueLayout, work_queue};
use ringwright_types::Result;

use super::driver::call;
use super::{Gpu, arguments, raw, throttle};
use crate::host_driven::Submission;
use crate::kernel_abi as abi;

/// Long enough for a stream's queue to fill behind it.
const HOLD: Duration = Duration::from_millis(2);
/// As many can later be live at once without the driver allocating.
const GRAPHS: u32 = 32;
const GRAPH_LAUNCHES: u32 = 50;

impl Gpu {
    pub(super) fn warm_up(&self) -> Result<()> {
        let streams =
            (0..self.info.queues).map(|_| self.create_stream()).collect::<Result<Vec<_>>>()?;
        let word = *self.bounce_buffer.lock();
        let first = streams[0];
        let verify = BenchOp::Verify {
            actual: word,
            expected: word,
            elements: 0,
            element_bytes: 1,
            wrong: word,
        };
        // SAFETY: the bounce buffer lives as long as the GPU, and nothing else uses it yet.
        unsafe { BenchOps::enqueue(self, first, verify) }?;
        // SAFETY: as above.
        unsafe { BenchOps::enqueue(self, first, BenchOp::StartClock(word)) }?;
        for kernel in [self.kernels.ll, self.kernels.wide_ll, self.kernels.ll_with_network] {
            let args = abi::LlArgs::zeroed();
            self.enqueue(first, 1, |stream| kernel.launch((1, 64, 1), stream, [&args]))?;
        }
        let no_group = abi::LlGroupArgs::zeroed();
        self.enqueue(first, 1, |stream| {
            self.kernels.ll_group.launch((1, 64, 1), stream, [&no_group])
        })?;
        for kernel in [self.kernels.await_sender, self.kernels.await_signals] {
            let no_peers = abi::AwaitArgs::zeroed();
            self.enqueue(first, 1, |stream| kernel.launch((1, 1, 1), stream, [&no_peers]))?;
        }
        self.post_signal(first, word)?;
        self.warm_up_bursts(first);
        for &stream in &streams {
            // SAFETY: a delay uses no memory.
            unsafe { BenchOps::enqueue(self, stream, BenchOp::Delay(HOLD)) }?;
            self.launch_nothing(stream, throttle::CAPACITY / throttle::LARGE_LAUNCH)?;
        }
        let graph = |_| {
            self.begin_capture(first)?;
            self.launch_nothing(first, GRAPH_LAUNCHES)?;
            let graph = self.end_capture(first)?;
            // SAFETY: its launches use no memory.
            unsafe { self.replay(graph, first) }?;
            Ok(graph)
        };
        let graphs = (0..GRAPHS).map(graph).collect::<Result<Vec<_>>>()?;
        for &stream in streams.iter() {
            self.submit(|| call!(self.driver, cuStreamSynchronize(raw(stream))))?;
        }
        for graph in graphs {
            self.destroy_graph(graph);
        }
        for stream in streams.into_iter().rev() {
            self.destroy_stream(stream);
        }
        Ok(())
    }

    /// Uses a work queue that has timed out, so that no burst has anything to wait for.
    fn warm_up_bursts(&self, stream: StreamId) {
        let bounce_buffer = *self.bounce_buffer.lock();
        // The benchmark kernels use the first words.
        let queue = bounce_buffer + 128;
        // SAFETY: the bounce buffer is host memory with room for a queue of one worker.
        unsafe {
            crate::raw::write(queue, &[0; WorkQueueLayout::item(1) as usize]);
            self.store_word(queue + work_queue::TIMED_OUT, 1);
        }
        let args =
            abi::WorkerArgs { work_queue: queue, status: bounce_buffer, ..Zeroable::zeroed() };
        let bursts = 1 + u32::from(self.has_stream_waits());
        // A failure is ignored, since such a device can still run plans in a kernel.
        let _ = self.enqueue_bursts(stream, args, 1, Submission { launch_id: 1, bursts });
    }

    /// Launches the interpreter with a work of no channels.
    fn launch_nothing(&self, stream: StreamId, times: u32) -> Result<()> {
        let work = abi::Work { blocks: 1, ..Zeroable::zeroed() };
        let args = arguments::packed_args(Zeroable::zeroed(), &[work], vec![0])?;
        for _ in 0..times {
            self.launch_plans(self.kernels.plans, stream, &args, 1)?;
        }
        Ok(())
    }
}

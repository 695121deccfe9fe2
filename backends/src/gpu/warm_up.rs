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
use super::{Gpu, abi, pace, raw};
use crate::host;
use crate::host_driven::Booking;

/// Long enough for a stream's queue to fill behind it.
const HOLD: Duration = Duration::from_millis(2);
/// As many can later be live at once without the driver allocating.
const GRAPHS: u32 = 32;
const GRAPH_LAUNCHES: u32 = 50;

impl Gpu {
    pub(super) fn warm_up(&self) -> Result<()> {
        let streams =
            (0..self.info.queues).map(|_| self.create_stream()).collect::<Result<Vec<_>>>()?;
        let (word, first) = (*self.window.lock(), streams[0]);
        let verify = BenchOp::Verify {
            actual: word,
            expected: word,
            elements: 0,
            element_bytes: 1,
            wrong: word,
        };
        unsafe { BenchOps::enqueue(self, first, verify) }?;
        unsafe { BenchOps::enqueue(self, first, BenchOp::StartClock(word)) }?;
        self.enqueue(first, 1, |stream| {
            self.kernels.packets.launch((1, 64, 1), stream, [&abi::Packets::zeroed()])
        })?;
        self.warm_up_steps(first);
        for &stream in &streams {
            unsafe { BenchOps::enqueue(self, stream, BenchOp::Delay(HOLD)) }?;
            self.launch_nothing(stream, pace::CAPACITY / pace::LARGE_LAUNCH)?;
        }
        let graph = |_| {
            self.begin_capture(first)?;
            self.launch_nothing(first, GRAPH_LAUNCHES)?;
            self.end_capture(first)
                .and_then(|graph| unsafe { self.replay(graph, first) }.map(|()| graph))
        };
        let graphs = (0..GRAPHS).map(graph).collect::<Result<Vec<_>>>()?;
        streams.iter().try_for_each(|&stream| {
            self.submit(|| call!(self.driver, cuStreamSynchronize(raw(stream))))
        })?;
        graphs.into_iter().for_each(|graph| self.destroy_graph(graph));
        streams.into_iter().rev().for_each(|stream| self.destroy_stream(stream));
        Ok(())
    }

    /// Posts to a desk that workers have deserted, so that no step has anything to wait for.
    fn warm_up_steps(&self, stream: StreamId) {
        let window = *self.window.lock();
        // The first words are the instruments'.
        let shift = abi::Shift { desk: window + 128, status: window, ..Zeroable::zeroed() };
        host::write(shift.desk, &[0; WorkQueueLayout::item(1) as usize]);
        unsafe { self.store_word(shift.desk + work_queue::TIMED_OUT, 1) };
        // A device without stream waits can still run fused plans.
        let steps = 1 + u32::from(self.has_stream_waits());
        let _ = self.enqueue_steps(stream, shift, 1, Booking { ticket: 1, steps });
    }

    /// Launches the interpreter with a job of no channels.
    fn launch_nothing(&self, stream: StreamId, times: u32) -> Result<()> {
        let (mut arguments, job) =
            (abi::Launch::zeroed(), [abi::Job { blocks: 1, ..Zeroable::zeroed() }]);
        let words: &[u64] = bytemuck::cast_slice(&job);
        arguments.words[..words.len()].copy_from_slice(words);
        arguments.seat.words = words.len() as u32;
        let launch = |stream| self.kernels.plans.launch((1, abi::THREADS, 1), stream, [&arguments]);
        (0..times).try_for_each(|_| self.enqueue(stream, pace::LARGE_LAUNCH, launch))
    }
}

//! The device's own copy rate, which bounds what ranks that share its memory can reach.

use std::sync::Arc;
use std::time::Instant;

use ringwright_engine::comm::Context;
use ringwright_engine::hal::BenchOp;
use ringwright_engine::protocol::MemoryKind;
use ringwright_os::Backoff;
use ringwright_types::Result;
use ringwright_types::units::{GIB, MIB};

const COPIES: u64 = 10;

/// GB/s, read plus written: the median of five batches of copies far larger than any cache.
pub fn measure(context: &Arc<Context>) -> Result<f64> {
    let device = &context.device;
    let bytes = if device.capabilities().resident_channels.is_some() { GIB } else { 64 * MIB };
    let source = context.memory.allocate_unlisted(bytes, MemoryKind::Device)?;
    let target = context.memory.allocate_unlisted(bytes, MemoryKind::Device)?;
    let noise: Vec<u8> =
        (0..4 * MIB).map(|index| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u8).collect();
    for at in (0..bytes).step_by(noise.len()) {
        // SAFETY: the noise's length divides the size of `source`.
        unsafe { device.allocator().write(source.address() + at, &noise) }?;
    }
    let stream = device.queue().create_stream()?;
    let copy = BenchOp::Copy { from: source.address(), to: target.address(), bytes };
    let batch = |_| {
        let start = Instant::now();
        let mut backoff = Backoff::default();
        // SAFETY: both buffers outlive the wait below.
        let enqueue = |_| unsafe { device.bench_ops().enqueue(stream, copy) };
        // A failure must not skip the wait for the copies before it.
        let enqueued = (0..COPIES).try_for_each(enqueue);
        while !device.queue().poll(stream)? {
            backoff.pause();
        }
        enqueued.map(|()| (2 * COPIES * bytes) as f64 / start.elapsed().as_nanos() as f64)
    };
    let rates: Result<Vec<f64>> = (0..5).map(batch).collect();
    device.queue().destroy_stream(stream);
    let mut rates = rates?;
    rates.sort_by(f64::total_cmp);
    Ok(rates[2])
}

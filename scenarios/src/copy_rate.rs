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
    let (source, target) = (
        context.memory.allocate_unlisted(bytes, MemoryKind::Device)?,
        context.memory.allocate_unlisted(bytes, MemoryKind::Device)?,
    );
    let noise: Vec<u8> =
        (0..4 * MIB).map(|index| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u8).collect();
    (0..bytes)
        .step_by(noise.len())
        .try_for_each(|at| unsafe { device.allocator().write(source.address() + at, &noise) })?;
    let (stream, copy) = (
        device.queue().create_stream()?,
        BenchOp::Copy { from: source.address(), to: target.address(), bytes },
    );
    let batch = |_| {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        let enqueued =
            (0..COPIES).try_for_each(|_| unsafe { device.bench_ops().enqueue(stream, copy) });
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

//! Keeps one communicator's calls in order, whichever of the program's streams they are on.

use std::sync::Arc;

use ringwright_backends::gpu::{Gpu, LaunchOrder};
use ringwright_engine::hal::{Queue, StreamId};

use super::call::Batch;
use crate::{Device, Result, Stream};

pub enum StreamBinding {
    Program(Arc<Gpu>, LaunchOrder),
    /// The backend has no streams of the program's, so the communicator has its own.
    Own(Device, Stream),
}

impl StreamBinding {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(match &device.gpu {
            Some(gpu) => Self::Program(gpu.clone(), LaunchOrder::new(gpu)?),
            None => Self::Own(device.clone(), device.stream()?),
        })
    }

    /// `launch` gets a stream that comes after all of the batch's, and that they all then wait for.
    ///
    /// # Safety
    /// The batch's streams and events are live ones of this device.
    pub unsafe fn run(
        &self,
        batch: &Batch,
        launch: impl FnOnce(StreamId) -> Result<()>,
    ) -> Result<()> {
        let (gpu, order) = match self {
            Self::Program(gpu, order) => (gpu, order),
            Self::Own(_, stream) => return launch(StreamId(stream.handle())),
        };
        let Some((&first, others)) = batch.streams.split_first() else { return Ok(()) };
        for &other in others {
            gpu.stream_wait_stream(other, first)?;
        }
        order.run(first, || {
            for &event in &batch.launch_events {
                // SAFETY: as the caller promises.
                unsafe { gpu.record_for_program(event, first) }?;
            }
            launch(first)
        })?;
        for &other in others {
            gpu.stream_wait_stream(first, other)?;
        }
        Ok(())
    }

    pub fn is_idle(&self) -> Result<bool> {
        match self {
            Self::Program(_, order) => order.is_idle(),
            Self::Own(device, stream) => device.hal().queue().poll(StreamId(stream.handle())),
        }
    }

    pub fn is_in_graphs(&self) -> bool {
        matches!(self, Self::Program(_, order) if order.is_in_graphs())
    }
}

//! A GPU as the engine sees it.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cudarc::driver::sys;
use parking_lot::Mutex;
use ringwright_engine::hal::{
    AllocDesc, Allocator, BenchOp, BenchOps, Capabilities, Device, GraphId, Graphs, Ipc, IpcHandle,
    MemoryInfo, Multicast, Queue, Rdma, RegisteredMemory, Sharing, StreamId, StreamOp,
};
use ringwright_engine::protocol::{DevComm, MemoryKind, WorkBatch};
use ringwright_os::{Backoff, Mapping};
use ringwright_types::{Address, Error, Result};

use super::driver::{Driver, Shared, call, fetch};
use super::memory::Kind;
use super::throttle::LaunchThrottle;
use super::vmm::{DESCRIPTOR_HANDLE, FABRIC_HANDLE};
use super::vmm_blocks;
use super::{BOUNCE_WORDS, Gpu, cuda, external_stream, new_stream, raw, registration, sharing};
use crate::host_driven;

/// How long a peer's memory may take to accept a word.
const PROBE_DEADLINE: Duration = Duration::from_secs(5);

impl Device for Gpu {
    fn capabilities(&self) -> &Capabilities {
        &self.info
    }

    fn allocator(&self) -> &dyn Allocator {
        self
    }

    fn ipc(&self) -> &dyn Ipc {
        self
    }

    fn queue(&self) -> &dyn Queue {
        self
    }

    fn graphs(&self) -> &dyn Graphs {
        self
    }

    fn bench_ops(&self) -> &dyn BenchOps {
        self
    }
    fn rdma(&self) -> Option<&dyn Rdma> {
        Some(self)
    }

    fn multicast(&self) -> Option<&dyn Multicast> {
        self.info.has_multicast.then_some(self)
    }
}

impl Gpu {
    /// Waits for the commands that `enqueue` gives a new stream. Commands that hang take their stream
    /// with them, so it is not the service stream.
    pub(super) fn run_probe(
        &self,
        what: &str,
        enqueue: impl FnOnce(StreamId) -> Result<()>,
    ) -> Result<()> {
        let stream = self.create_stream()?;
        let mut backoff = Backoff::default();
        let enqueued = enqueue(stream);
        while !self.poll(stream)? {
            if backoff.waited() >= PROBE_DEADLINE {
                return Err(Error::Driver(format!("{what} never finished")));
            }
            backoff.pause();
        }
        self.destroy_stream(stream);
        enqueued
    }
}

impl Allocator for Gpu {
    fn memory_info(&self) -> Result<MemoryInfo> {
        self.flush_if_idle();
        let _entered = self.context.enter()?;
        let mut total = 0;
        let free = fetch!(self.driver, cuMemGetInfo_v2(&raw mut total))?;
        Ok(MemoryInfo { free: free as u64, total: total as u64 })
    }

    fn allocate(&self, desc: &AllocDesc) -> Result<Address> {
        let AllocDesc { bytes, kind, sharing } = *desc;
        match (kind, sharing) {
            (MemoryKind::Device, Sharing::Private) => self.obtain(bytes, Kind::Plain),
            (MemoryKind::Device, Sharing::Devices) => self.obtain(bytes, Kind::Uncached),
            (MemoryKind::Device, Sharing::Processes) if bytes <= sharing::HALF_GRANULE => {
                if let Some(address) = self.blocks.lock().take_spare_half() {
                    return Ok(address);
                }
                self.obtain(sharing::GRANULE, Kind::Shared)
                    .inspect(|&start| self.blocks.lock().split(start))
            }
            (MemoryKind::Device, Sharing::Processes) => {
                self.obtain(bytes.next_multiple_of(sharing::GRANULE), Kind::Shared)
            }
            (MemoryKind::Device, Sharing::Machines) => self.obtain_vmm(bytes, FABRIC_HANDLE),
            (MemoryKind::Device, Sharing::Multicast) => self.obtain_vmm(bytes, DESCRIPTOR_HANDLE),
            (MemoryKind::Host, Sharing::Private | Sharing::Devices) => {
                self.obtain(bytes, Kind::Host)
            }
            (MemoryKind::Host, _) => {
                let _entered = self.context.enter()?;
                self.blocks.lock().regions.pin(self.driver, Mapping::create(bytes)?)
            }
        }
    }

    unsafe fn free(&self, address: Address) {
        self.blocks.lock().release(address);
        self.flush_if_idle();
    }

    unsafe fn zero(&self, address: Address, bytes: u64) -> Result<()> {
        // A memset is a kernel, which may find every multiprocessor taken. A copy needs none.
        static ZEROS: [u8; 1 << 22] = [0; _];
        for offset in (0..bytes).step_by(ZEROS.len()) {
            let length = ZEROS.len().min((bytes - offset) as usize);
            // SAFETY: the piece is within the caller's range.
            unsafe { self.write(address + offset, &ZEROS[..length]) }?;
        }
        Ok(())
    }

    unsafe fn write(&self, address: Address, data: &[u8]) -> Result<()> {
        if self.is_on_host(address) {
            // SAFETY: as the caller promises.
            unsafe { crate::raw::write(address, data) };
            return Ok(());
        }
        self.service(|stream| {
            call!(
                self.driver,
                cuMemcpyHtoDAsync_v2(address, data.as_ptr().cast(), data.len(), stream)
            )
        })
    }

    unsafe fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        self.service(|stream| {
            call!(
                self.driver,
                cuMemcpyDtoHAsync_v2(data.as_mut_ptr().cast(), address, data.len(), stream)
            )
        })
    }

    unsafe fn read_words(&self, address: Address, words: &mut [u64]) -> Result<()> {
        let is_on_host = self.is_on_host(address);
        let bounce_buffer = self.bounce_buffer.lock();
        for (words, mut from) in
            words.chunks_mut(BOUNCE_WORDS).zip((address..).step_by(8 * BOUNCE_WORDS))
        {
            if !is_on_host {
                let to = ptr::with_exposed_provenance_mut(*bounce_buffer as usize);
                self.service(|stream| {
                    call!(self.driver, cuMemcpyDtoHAsync_v2(to, from, size_of_val(words), stream))
                })?;
                from = *bounce_buffer;
            }
            // SAFETY: it is the caller's host memory, or the locked bounce buffer.
            unsafe { crate::raw::read_words(from, words) };
        }
        Ok(())
    }

    unsafe fn load_word(&self, address: Address) -> u64 {
        // SAFETY: as the caller promises.
        unsafe { crate::raw::word(address) }.load(Ordering::Acquire)
    }

    unsafe fn store_word(&self, address: Address, value: u64) {
        // SAFETY: as the caller promises.
        unsafe { crate::raw::word(address) }.store(value, Ordering::Release);
    }
}

impl Ipc for Gpu {
    fn export(&self, address: Address, kind: MemoryKind) -> Result<IpcHandle> {
        let mut blocks = self.blocks.lock();
        let _entered = self.context.enter()?;
        let key = if let Some(key) = blocks.vmm.export(address)? {
            key
        } else if let Some(start) = blocks.shared_block(address) {
            let mut key = sharing::export(self.driver, start)?;
            key.extend((address != start).then_some(sharing::UPPER_HALF_MARK));
            key
        } else {
            blocks
                .regions
                .mapping(address)
                .map(|mapping| mapping.key())
                .transpose()?
                .unwrap_or_default()
        };
        Ok(IpcHandle { owner: self.info.location, kind, address, key })
    }

    fn close_export(&self, address: Address) {
        if let Some(mapping) = self.blocks.lock().regions.mapping(address) {
            mapping.seal();
        }
    }

    fn import(&self, handle: &IpcHandle) -> Result<Address> {
        // Peer access does not cover VMM memory, so even its own process maps it again.
        if let Some(key) = registration::list_key(&handle.key) {
            let _entered = self.context.enter()?;
            let range = registration::import(key, self.context.device)?;
            return Ok(self.blocks.lock().regions.keep(range));
        }
        if let Some(fabric_handle) = vmm_blocks::handle_in(&handle.key) {
            let _entered = self.context.enter()?;
            let device = self.context.device;
            return match handle.owner {
                owner if owner == self.info.location => Ok(handle.address),
                owner if owner.process == self.info.location.process => {
                    vmm_blocks::share_in_process(handle.address, fabric_handle, device)
                }
                _ => self.blocks.lock().vmm.import(fabric_handle, device),
            };
        }
        if handle.owner.process != self.info.location.process {
            let _entered = self.context.enter()?;
            return self.blocks.lock().regions.open(self.driver, handle);
        }
        if handle.kind == MemoryKind::Device && handle.owner.device != self.info.location.device {
            self.enable_access(handle.owner.device)?;
        }
        Ok(handle.address)
    }

    unsafe fn close_import(&self, address: Address) {
        // SAFETY: as the caller promises.
        unsafe { self.free(address) }
    }

    unsafe fn start_closing(&self, address: Address) {
        self.blocks.lock().release(address);
    }

    fn finish_closing(&self) -> bool {
        self.flush_unless_replay_is_near();
        !self.blocks.lock().has_released()
    }

    fn register(&self, buffer: Range<Address>) -> Result<RegisteredMemory> {
        let Driver::Cuda = self.driver else {
            return Err(Error::Unavailable("HIP does not tell what a buffer is part of".into()));
        };
        let _entered = self.context.enter()?;
        registration::export(self.info.location, buffer)
    }

    fn buffer_id(&self, address: Address) -> Option<u64> {
        let Driver::Cuda = self.driver else { return None };
        self.context.enter_to_enqueue().ok().and_then(|_entered| cuda::buffer_id(address))
    }

    fn is_peer_accessible(&self, address: Address) -> bool {
        match self.driver {
            Driver::Cuda => {
                self.context.enter_to_enqueue().is_ok_and(|_entered| cuda::is_plain(address))
            }
            // HIP does not tell a program's plain allocations from its pools.
            Driver::Hip(_) => self.can_publish && self.blocks.lock().kind_of(address).is_some(),
        }
    }

    unsafe fn probe(&self, from: Address, to: Address, kind: MemoryKind) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            // No link leads to this GPU's own memory, and a copy within it may need a multiprocessor.
            if kind == MemoryKind::Host || self.blocks.lock().kind_of(to).is_some() {
                let mut word = [0];
                return self
                    .read_words(from, &mut word)
                    .and_then(|()| self.write_word(to, word[0]));
            }
            let copy =
                |stream| BenchOps::enqueue(self, stream, BenchOp::Copy { from, to, bytes: 8 });
            self.run_probe("a test copy to another GPU", copy)
        }
    }
}

impl Queue for Gpu {
    fn create_stream(&self) -> Result<StreamId> {
        let mut streams = self.streams.lock();
        let _entered = self.context.enter()?;
        let stream = streams.spare.pop().map_or_else(|| new_stream(self.driver), Ok)?;
        streams.live.push(stream);
        self.throttles
            .write()
            .entry(stream)
            .or_insert_with(|| Arc::new(Mutex::new(LaunchThrottle::new(self.driver))));
        self.stream_count.fetch_add(1, Ordering::Relaxed);
        Ok(stream)
    }

    fn destroy_stream(&self, stream: StreamId) {
        let mut streams = self.streams.lock();
        streams.live.retain(|&live| live != stream);
        streams.spare.push(stream);
        self.stream_count.fetch_sub(1, Ordering::Relaxed);
        drop(streams);
        self.flush_if_idle();
    }

    unsafe fn launch(&self, stream: StreamId, batch: &WorkBatch) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.launch_all(stream, std::slice::from_ref(batch)) }
    }

    unsafe fn launch_all(&self, stream: StreamId, batches: &[WorkBatch]) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            match batches.first().and_then(|batch| batch.dev_comm.layout.work_queue) {
                Some(layout) => batches
                    .iter()
                    .try_for_each(|batch| self.launch_host_driven(stream, batch, layout)),
                None => self.launch_in_kernels(stream, batches),
            }
        }
    }

    fn has_stream_ops(&self) -> bool {
        self.has_stream_waits()
    }

    unsafe fn launch_ops(
        &self,
        stream: StreamId,
        dev_comm: &DevComm,
        tag: u64,
        ops: &[StreamOp],
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.enqueue_ops(stream, dev_comm, tag, ops) }
    }

    fn release_comm(&self, comm: &DevComm) {
        host_driven::release(comm);
    }

    fn stream_wait_stream(&self, earlier: StreamId, later: StreamId) -> Result<()> {
        self.submit(|| {
            let Shared(event) = self.driver.new_event()?;
            let ordered = call!(self.driver, cuEventRecord(event, raw(earlier)))
                .and_then(|()| call!(self.driver, cuStreamWaitEvent(raw(later), event, 0)));
            call!(self.driver, cuEventDestroy_v2(event)).and(ordered)
        })
    }

    fn poll(&self, stream: StreamId) -> Result<bool> {
        let _entered = self.context.enter()?;
        self.is_idle(stream)
    }

    fn progress(&self) {}
}

impl Graphs for Gpu {
    fn begin_capture(&self, stream: StreamId) -> Result<()> {
        // Relaxed, so that other ranks' threads, and this one, may still allocate and copy.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        self.submit(|| call!(self.driver, cuStreamBeginCapture_v2(raw(stream), mode)))
    }

    fn is_capturing(&self, stream: StreamId) -> bool {
        self.context.enter_to_enqueue().is_ok_and(|_entered| self.driver.is_capturing(raw(stream)))
    }

    fn keep_with_capture(&self, stream: StreamId, count: Arc<()>) -> Result<()> {
        let _entered = self.context.enter_to_enqueue()?;
        external_stream::keep_with_capture(self.driver, raw(stream), count)
    }

    fn end_capture(&self, stream: StreamId) -> Result<GraphId> {
        self.keep_capture(stream)
    }

    unsafe fn replay(&self, graph: GraphId, stream: StreamId) -> Result<()> {
        self.launch_graph(graph, stream)
    }

    fn destroy_graph(&self, graph: GraphId) {
        self.discard_graph(graph);
    }
}

impl BenchOps for Gpu {
    unsafe fn enqueue(&self, stream: StreamId, op: BenchOp) -> Result<()> {
        let kernels = &self.kernels;
        self.enqueue(stream, 1, |stream| match op {
            BenchOp::Delay(time) | BenchOp::HostDelay(time) => {
                kernels.delay.launch((1, 1, 1), stream, [&(time.as_nanos() as u64)])
            }
            BenchOp::Copy { from, to, bytes } => {
                call!(self.driver, cuMemcpyDtoDAsync_v2(to, from, bytes as usize, stream))
            }
            BenchOp::StartClock(total) => {
                kernels.add_time.launch((1, 1, 1), stream, [&total, &u64::MAX])
            }
            BenchOp::StopClock(total) => kernels.add_time.launch((1, 1, 1), stream, [&total, &1]),
            BenchOp::Verify { actual, expected, elements, element_bytes, wrong } => {
                let grid = (elements.div_ceil(256).clamp(1, 1024) as u32, 256, 1);
                kernels.verify.launch(
                    grid,
                    stream,
                    [&actual, &expected, &elements, &element_bytes, &wrong],
                )
            }
        })
    }
}

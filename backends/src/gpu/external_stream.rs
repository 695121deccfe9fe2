//! Working on streams that belong to the program, which may be captured or destroyed at any time.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys;
use parking_lot::Mutex;
use ringwright_engine::hal::StreamId;
use ringwright_types::{Address, Error, Result};

use super::driver::{Driver, Event, Shared, call, fetch};
use super::memory::Kind;
use super::{Gpu, cuda, memory, raw, sharing};

impl Gpu {
    /// Memory that is the program's own: it is on no ledger, and freeing it waits for the GPU.
    pub fn allocate_for_program(&self, bytes: u64) -> Result<Address> {
        let _entered = self.context.enter()?;
        // Only whole granules can be registered.
        let bytes = bytes.checked_next_multiple_of(sharing::GRANULE).unwrap_or(bytes);
        memory::allocate(self.driver, bytes, Kind::Plain)
    }

    /// # Safety
    /// The address is from [`Self::allocate_for_program`], and is not used again.
    pub unsafe fn free_for_program(&self, address: Address) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(self.driver, cuMemFree_v2(address))
    }

    /// # Safety
    /// The event and the stream are live ones of this GPU's driver.
    pub unsafe fn record_for_program(&self, event: u64, stream: StreamId) -> Result<()> {
        let _entered = self.context.enter_to_enqueue()?;
        let event = ptr::with_exposed_provenance_mut(event as usize);
        call!(self.driver, cuEventRecord(event, raw(stream)))
    }
}

/// Makes one communicator's launches follow each other, whichever streams and graphs they are in.
pub struct LaunchOrder {
    gpu: Arc<Gpu>,
    /// After the last launch. CUDA's graphs wait for it and record it too; ROCm 6's cannot.
    end: Event,
    /// After the last launch of the latest capture.
    captured_end: Event,
    latest: Mutex<Latest>,
    /// Each graph that has a launch holds a count.
    graphs: Arc<()>,
}

#[derive(Default)]
struct Latest {
    /// The id of the stream that has the last launch, unless a graph may have had a later one.
    stream: Option<u64>,
    capture: Option<Capture>,
}

struct Capture {
    id: u64,
    /// The node that records the end, and the nodes that it follows.
    recorder: Option<(Node, Vec<Node>)>,
}

type Node = Shared<sys::CUgraphNode_st>;

/// A capture's id, its graph, and the nodes that the next one will follow.
fn capture_of(
    driver: Driver,
    stream: sys::CUstream,
) -> Result<Option<(u64, sys::CUgraph, Vec<Node>)>> {
    let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut status = none;
    let mut id = 0;
    let mut graph = ptr::null_mut();
    let mut nodes = ptr::null();
    let mut count = 0;
    call!(
        driver,
        cuStreamGetCaptureInfo_v2(
            stream,
            &raw mut status,
            &raw mut id,
            &raw mut graph,
            &raw mut nodes,
            &raw mut count
        )
    )?;
    // SAFETY: the driver's list holds until the next call on the stream.
    let nodes = (0..count).map(|index| Shared(unsafe { *nodes.add(index) }));
    Ok((status != none).then(|| (id, graph, nodes.collect())))
}

unsafe extern "C" fn release_graph(count: *mut c_void) {
    // SAFETY: `keep_with_capture` made the pointer with `into_raw`, and the driver calls this once.
    drop(unsafe { Arc::<()>::from_raw(count.cast()) });
}

/// Has the graph that `stream` is being captured into hold the count, until it and all its
/// executable copies are destroyed.
pub(super) fn keep_with_capture(
    driver: Driver,
    stream: sys::CUstream,
    count: Arc<()>,
) -> Result<()> {
    let not_captured = || Error::Invalid("the stream is not being captured".into());
    let (_, graph, _) = capture_of(driver, stream)?.ok_or_else(not_captured)?;
    let count = Arc::into_raw(count).cast_mut().cast();
    let unsynchronised = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let object = fetch!(driver, cuUserObjectCreate(count, Some(release_graph), 1, unsynchronised))?;
    let moves = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
    call!(driver, cuGraphRetainUserObject(graph, object, 1, moves))
}

impl LaunchOrder {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let _entered = gpu.context.enter()?;
        let end = gpu.driver.new_event()?;
        let captured_end = gpu.driver.new_event()?;
        gpu.external_ends.lock().push(end);
        Ok(Self {
            gpu: gpu.clone(),
            end,
            captured_end,
            latest: Mutex::default(),
            graphs: Arc::default(),
        })
    }

    pub fn is_idle(&self) -> Result<bool> {
        let _entered = self.gpu.context.enter()?;
        self.gpu.driver.has_passed(self.end)
    }

    /// Whether a graph could still replay a launch.
    pub fn is_in_graphs(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    /// `launch` enqueues on `stream`.
    pub fn run(&self, stream: StreamId, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let _entered = self.gpu.context.enter_to_enqueue()?;
        let stream = raw(stream);
        let driver = self.gpu.driver;
        let current_capture = capture_of(driver, stream)?;
        // A program that captures all the time leaves no other moment for this.
        if current_capture.is_some() {
            self.gpu.flush_if_idle();
        }
        // The GPU looks idle until the end is recorded, and freeing would then wait for the launch.
        let _no_free = self.gpu.no_free.read();
        let mut latest = self.latest.lock();
        let previous = latest.stream.take();
        let Some((id, ..)) = current_capture else {
            // A wait takes the driver's lock even when it is needless. A handle can be reused, an id not.
            let own = match driver {
                Driver::Cuda if !self.is_in_graphs() => Some(cuda::stream_id(stream)?),
                _ => None,
            };
            if own.is_none() || own != previous {
                call!(driver, cuStreamWaitEvent(stream, self.end.0, 0))?;
            }
            latest.stream = own;
            let launched = launch();
            return launched.and(call!(driver, cuEventRecord(self.end.0, stream)));
        };
        let capture = match &mut latest.capture {
            Some(capture) if capture.id == id => {
                call!(driver, cuStreamWaitEvent(stream, self.captured_end.0, 0))
                    .map(|()| capture)?
            }
            other => {
                self.join_capture(stream).map(|()| other.insert(Capture { id, recorder: None }))?
            }
        };
        let launched = launch();
        *self.gpu.last_capture.lock() = Some(Instant::now());
        if let Driver::Cuda = driver {
            self.record_in_graph(stream, capture)?;
        }
        launched.and(call!(driver, cuEventRecord(self.captured_end.0, stream)))
    }

    /// A node between two kernels delays the second by microseconds, so a graph has just one,
    /// which is moved behind each new launch.
    fn record_in_graph(&self, stream: sys::CUstream, capture: &mut Capture) -> Result<()> {
        let Some((_, graph, latest)) = capture_of(Driver::Cuda, stream)? else { return Ok(()) };
        let add = || cuda::fetch!(cuGraphAddEventRecordNode(graph, ptr::null(), 0, self.end.0));
        let (recorder, earlier) = match capture.recorder.take() {
            Some(known) => known,
            None => (Shared(add()?), Vec::new()),
        };
        for node in earlier {
            cuda::call!(cuGraphRemoveDependencies(
                graph,
                &raw const node.0,
                &raw const recorder.0,
                1
            ))?;
        }
        for node in &latest {
            cuda::call!(cuGraphAddDependencies(
                graph,
                &raw const node.0,
                &raw const recorder.0,
                1
            ))?;
        }
        capture.recorder = Some((recorder, latest));
        Ok(())
    }

    fn join_capture(&self, stream: sys::CUstream) -> Result<()> {
        let driver = self.gpu.driver;
        let external = sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32;
        if let Driver::Cuda = driver {
            call!(driver, cuStreamWaitEvent(stream, self.end.0, external))?;
        }
        keep_with_capture(driver, stream, self.graphs.clone())
    }
}

impl Drop for LaunchOrder {
    fn drop(&mut self) {
        self.gpu.external_ends.lock().retain(|end| end.0 != self.end.0);
        let Ok(_entered) = self.gpu.context.enter() else { return };
        for event in [self.end, self.captured_end] {
            let _ = call!(self.gpu.driver, cuEventDestroy_v2(event.0));
        }
    }
}

//! Working on streams that belong to the program, which may be captured or destroyed at any time.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use parking_lot::Mutex;
use ringwright_engine::device::{Device, Residence, StreamId};
use ringwright_engine::{Address, Result, require};

use super::driver::{self, Shared, call, fetch};
use super::{Cuda, memory, raw};

/// The GPU that the calling thread has chosen.
pub fn current_device() -> Result<usize> {
    driver::initialise()?;
    Ok(fetch!(cuCtxGetDevice()).unwrap_or(0) as usize)
}

pub(super) fn has_passed(event: sys::CUevent) -> Result<bool> {
    // SAFETY: the driver is loaded and the event is live.
    match unsafe { sys::cuEventQuery(event) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => driver::check("a kernel", status).map(|()| true),
    }
}

impl Cuda {
    /// Memory that is the program's own: it is on no ledger, and freeing it waits for the GPU.
    pub fn allocate_for_program(&self, bytes: u64) -> Result<Address> {
        let _entered = self.context.enter()?;
        memory::allocate(bytes, Residence::Device)
    }

    pub fn free_for_program(&self, address: Address) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuMemFree_v2(address))
    }

    /// Waits for the stream, and then reads what it may have written.
    pub fn read_after(&self, stream: StreamId, address: Address, data: &mut [u8]) -> Result<()> {
        require!(
            !self.is_capturing(stream),
            "a value in device memory cannot be read while its stream is captured"
        );
        let _entered = self.context.enter()?;
        call!(cuMemcpyDtoHAsync_v2(data.as_mut_ptr().cast(), address, data.len(), raw(stream)))?;
        call!(cuStreamSynchronize(raw(stream)))
    }
}

/// Makes one communicator's launches follow each other, whichever streams and graphs they are in.
pub struct Sequencer {
    cuda: Arc<Cuda>,
    /// After the last launch. Graphs wait for it and record it too.
    end: Shared<sys::CUevent_st>,
    /// After the last launch of the capture that has this id.
    captured_end: Shared<sys::CUevent_st>,
    capture: Mutex<Option<u64>>,
    /// Each graph that has a launch holds a count.
    graphs: Arc<()>,
}

unsafe extern "C" fn release_graph(count: *mut c_void) {
    // SAFETY: `join_capture` made the pointer with `into_raw`, and the driver calls this once.
    drop(unsafe { Arc::<()>::from_raw(count.cast()) });
}

impl Sequencer {
    pub fn new(cuda: &Arc<Cuda>) -> Result<Self> {
        let _entered = cuda.context.enter()?;
        let event = || {
            fetch!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)).map(Shared)
        };
        let (end, captured_end) = (event()?, event()?);
        cuda.foreign_ends.lock().push(end);
        Ok(Self {
            cuda: cuda.clone(),
            end,
            captured_end,
            capture: Mutex::default(),
            graphs: Arc::default(),
        })
    }

    pub fn is_idle(&self) -> Result<bool> {
        let _entered = self.cuda.context.enter()?;
        has_passed(self.end.0)
    }

    /// Whether a graph could still replay a launch.
    pub fn is_in_graphs(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    /// `launch` enqueues on `stream`.
    pub fn run(&self, stream: StreamId, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let (_entered, stream, mut last_capture) =
            (self.cuda.context.enter_to_enqueue()?, raw(stream), self.capture.lock());
        let (mut status, mut id, mut graph) =
            (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, 0, ptr::null_mut());
        call!(cuStreamGetCaptureInfo_v2(
            stream,
            &raw mut status,
            &raw mut id,
            &raw mut graph,
            ptr::null_mut(),
            ptr::null_mut()
        ))?;
        if status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            call!(cuStreamWaitEvent(stream, self.end.0, 0))?;
            let launched = launch();
            return launched.and(call!(cuEventRecord(self.end.0, stream)));
        }
        match *last_capture == Some(id) {
            true => call!(cuStreamWaitEvent(stream, self.captured_end.0, 0))?,
            false => self.join_capture(stream, graph)?,
        }
        let (launched, external) =
            (launch(), sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32);
        call!(cuEventRecordWithFlags(self.end.0, stream, external))?;
        call!(cuEventRecord(self.captured_end.0, stream))?;
        *last_capture = Some(id);
        launched
    }

    fn join_capture(&self, stream: sys::CUstream, graph: sys::CUgraph) -> Result<()> {
        call!(cuStreamWaitEvent(
            stream,
            self.end.0,
            sys::CUevent_wait_flags::CU_EVENT_WAIT_EXTERNAL as u32
        ))?;
        let count = Arc::into_raw(self.graphs.clone()).cast_mut().cast();
        let unsynchronised = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let object = fetch!(cuUserObjectCreate(count, Some(release_graph), 1, unsynchronised))?;
        call!(cuGraphRetainUserObject(
            graph,
            object,
            1,
            sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32
        ))
    }
}

impl Drop for Sequencer {
    fn drop(&mut self) {
        self.cuda.foreign_ends.lock().retain(|end| end.0 != self.end.0);
        let Ok(_entered) = self.cuda.context.enter() else { return };
        [self.end, self.captured_end]
            .iter()
            .for_each(|event| _ = call!(cuEventDestroy_v2(event.0)));
    }
}

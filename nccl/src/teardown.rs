//! Ending a communicator's calls, and the communicator itself.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ringwright_runtime::raw::Communicator;

use crate::comm::{Comm, drain, wait_until};
use crate::status::{Code, Handle, NcclResult, bad_argument, bad_usage, entry_points};

/// After this, an aborted communicator's kernels are queued behind something else, and are left to it.
const ABORT_WAIT: Duration = Duration::from_secs(2);

fn wait_for_aborted_calls(ready: &Communicator) {
    let start = Instant::now();
    wait_until(|| start.elapsed() >= ABORT_WAIT || ready.is_idle() != Ok(false));
}

/// Takes the handle away after `stop_calls`. In a forked child the rank stays the parent's.
fn end(handle: Handle, stop_calls: impl FnOnce(&Comm)) -> NcclResult {
    if handle == 0 || Comm::is_inherited(handle) {
        return Ok(Code::Success);
    }
    let comm = Comm::of(handle)?;
    stop_calls(&comm);
    comm.leave();
    drop(comm);
    Comm::unregister(handle);
    Ok(Code::Success)
}

entry_points! {
    fn ncclCommFinalize(handle: Handle) {
        if handle == 0 || Comm::is_inherited(handle) {
            return Ok(Code::Success);
        }
        let comm = Comm::of(handle)?;
        let ready = comm.ready()?;
        if ready.is_revoked() {
            return Err(bad_usage("a revoked communicator cannot be finalized"));
        }
        if comm.is_finalizing.swap(true, Ordering::Relaxed) {
            return Err(bad_usage("the communicator has already been finalized"));
        }
        if comm.settings.is_blocking {
            drain(ready);
        }
        comm.state()
    }

    fn ncclCommDestroy(handle: Handle) {
        end(handle, |comm| match comm.ready() {
            Ok(ready) => drain(ready),
            Err(_) => comm.abort(),
        })
    }

    fn ncclCommAbort(handle: Handle) {
        end(handle, |comm| {
            comm.abort();
            if let Ok(ready) = comm.ready() {
                wait_for_aborted_calls(ready);
            }
        })
    }

    fn ncclCommRevoke(handle: Handle, flags: c_int) {
        if handle == 0 {
            return Ok(Code::Success);
        }
        if flags != 0 {
            return Err(bad_argument(format!("the flags are {flags}, and must be 0")));
        }
        let comm = Comm::of(handle)?;
        let ready = comm.ready()?;
        if ready.is_revoked() || comm.is_finalizing.load(Ordering::Relaxed) {
            return Err(bad_argument("the communicator has already been revoked or finalized"));
        }
        ready.revoke();
        comm.abort_management_calls();
        if !comm.settings.is_blocking {
            return comm.state();
        }
        wait_for_aborted_calls(ready);
        Ok(Code::Success)
    }
}

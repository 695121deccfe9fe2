//! The version, memory for the program, and what cannot be honoured.

use std::collections::BTreeMap;
use std::ffi::c_int;

use parking_lot::Mutex;
use ringwright_engine::Address;

use crate::comm::{Comm, Handle};
use crate::place::Place;
use crate::status::{Code, Out, Outcome, bad_argument, bad_usage, entry_points};

/// The release whose interface this is, 2.28.9.
const VERSION: c_int = 22_809;

static ALLOCATED: Mutex<BTreeMap<Address, &'static Place>> = Mutex::new(BTreeMap::new());

fn unsupported(what: &str) -> Outcome {
    Err(bad_usage(format!("Ringwright has no {what}; run this part of the program on NCCL")))
}

entry_points! {
    fn ncclGetVersion(version: Out<c_int>) {
        version.set(VERSION)
    }

    fn ncclMemAlloc(address: Out<Address>, bytes: usize) {
        address.set(0)?;
        let place = Place::current()?;
        let allocated = place.allocate(bytes as u64)?;
        ALLOCATED.lock().insert(allocated, place);
        address.set(allocated)
    }

    fn ncclMemFree(address: Address) {
        if address != 0 {
            let place = ALLOCATED.lock().remove(&address);
            place.ok_or_else(|| bad_argument("the memory is not from ncclMemAlloc"))?.free(address)?;
        }
        Ok(Code::Success)
    }

    /// Registering is a hint: a call works on any buffer. The handle of one that is not lent is its
    /// address, which is no loan's number.
    fn ncclCommRegister(comm: Handle, buffer: Address, _bytes: usize, handle: Out<Address>) {
        let comm = Comm::of(comm)?;
        handle.set(buffer)?;
        let number = comm.ready().ok().and_then(|ready| ready.communicator.engine().0.lock().register(buffer));
        handle.set(number.unwrap_or(buffer))
    }

    fn ncclCommDeregister(comm: Handle, handle: Address) {
        let comm = Comm::of(comm)?;
        if let Some(ready) = comm.ready().ok().filter(|ready| ready.communicator.engine().0.lock().is_registered(handle)) {
            ready.drain();
            ready.communicator.engine().0.lock().deregister(handle);
        }
        Ok(Code::Success)
    }

    fn ncclCommWindowRegister() {
        unsupported("symmetric memory windows")
    }

    fn ncclCommWindowDeregister() {
        unsupported("symmetric memory windows")
    }

    fn ncclDevCommCreate() {
        unsupported("device API")
    }

    fn ncclDevCommDestroy() {
        unsupported("device API")
    }

    fn ncclAllReduceWithBias() {
        unsupported("all-reduce with a bias")
    }

    fn ncclCommQueryProperties() {
        unsupported("device API")
    }
}

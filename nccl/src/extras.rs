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

    /// Registering is a hint: a call works on any buffer.
    fn ncclCommRegister(comm: Handle, buffer: Address, _bytes: usize, handle: Out<Address>) {
        Comm::of(comm).and_then(|_| handle.set(buffer))
    }

    fn ncclCommDeregister(comm: Handle, _handle: Address) {
        Comm::of(comm).map(|_| Code::Success)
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

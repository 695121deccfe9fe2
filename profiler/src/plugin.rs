//! The tables that NCCL looks up. No function of theirs fails, whatever goes wrong here.

use std::ffi::{c_char, c_int};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};

use ringwright_telemetry::publisher;
use ringwright_telemetry::snapshot::CallState;

use crate::abi::event::{COLLECTIVE_API, GROUP, TRANSFER_API};
use crate::abi::{
    self, Descriptor, EventFunctions, InitArguments, InitV4, InitV5, Pointer, Table, Version,
};
use crate::communicators::{self, Identity};
use crate::handle::Handle;
use crate::{allocations, call_log, events, gpu, graphs, next_plugin, sampler};

#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Table<InitV4> = Table {
    name: c"Ringwright".as_ptr(),
    init: init_v4,
    events: EventFunctions { start: start_v4, stop, record_state, finalize },
};

#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Table<InitV5> = Table {
    name: c"Ringwright".as_ptr(),
    init: init_v5,
    events: EventFunctions { start: start_v5, stop, record_state, finalize },
};

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

pub fn warn(text: std::fmt::Arguments) {
    let _ = writeln!(std::io::stderr(), "ringwright: {text}");
}

/// After a fault of its own, the plugin does nothing but pass events on.
pub fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    if HAS_FAILED.load(Relaxed) {
        return None;
    }
    let result = catch_unwind(AssertUnwindSafe(work));
    if result.is_err() && !HAS_FAILED.swap(true, Relaxed) {
        warn(format_args!("this process is no longer watched, and its job goes on"));
    }
    result.ok()
}

/// Returns the communicator's entry, unless the table is full.
unsafe fn add_communicator(arguments: InitArguments) -> Option<u16> {
    let (account, origin) = allocations::take_over();
    let entry = communicators::add(Identity {
        entry: 0,
        id: arguments.id,
        // SAFETY: NCCL passes a string or null.
        name: String::from_utf8_lossy(unsafe { abi::text(arguments.name) })
            .chars()
            .take(80)
            .collect(),
        origin,
        nodes: arguments.nodes.max(1) as u32,
        ranks: arguments.ranks.max(1) as u32,
        rank: arguments.rank.max(0) as u32,
        gpu: gpu::current(),
        account,
        after_call: 0,
        after_launch: 0,
    });
    graphs::start();
    sampler::start();
    call_log::start();
    entry
}

unsafe fn init(
    version: Version,
    context: *mut Pointer,
    mask: *mut c_int,
    arguments: InitArguments,
) -> c_int {
    let next = guarded(|| next_plugin::load(version)).flatten().or(next_plugin::get());
    // SAFETY: these are NCCL's arguments, and it reads the mask atomically.
    unsafe {
        let entry = guarded(|| add_communicator(arguments)).flatten();
        let theirs = next.map_or(std::ptr::null_mut(), |next| next.init(arguments));
        if let Some(communicator) = entry.and_then(communicators::get) {
            communicator.next_context.store(theirs, Relaxed);
        }
        *context = entry.map_or(theirs, |entry| Handle::of_communicator(entry).pointer());
        MASK.store(mask, Relaxed);
    }
    update_mask();
    0
}

/// NCCL's mask of the events that it delivers.
static MASK: AtomicPtr<c_int> = AtomicPtr::new(std::ptr::null_mut());

/// Only calls from NCCL may do this, since the mask is in NCCL's own memory.
fn update_mask() {
    let own = if HAS_FAILED.load(Relaxed) { 0 } else { events::mask() };
    let wanted = (own | next_plugin::get().map_or(0, |next| next.mask())) as c_int;
    // SAFETY: `init` has been given the mask, which lasts as long as NCCL.
    unsafe { AtomicI32::from_ptr(MASK.load(Relaxed)) }.store(wanted, Relaxed);
}

#[allow(clippy::too_many_arguments, reason = "it is NCCL's signature")]
unsafe extern "C" fn init_v4(
    context: *mut Pointer,
    mask: *mut c_int,
    name: *const c_char,
    id: u64,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Pointer,
) -> c_int {
    // SAFETY: these are NCCL's arguments.
    unsafe {
        init(Version::V4, context, mask, InitArguments { id, name, nodes, ranks, rank, logger })
    }
}

#[allow(clippy::too_many_arguments, reason = "it is NCCL's signature")]
unsafe extern "C" fn init_v5(
    context: *mut Pointer,
    id: u64,
    mask: *mut c_int,
    name: *const c_char,
    nodes: c_int,
    ranks: c_int,
    rank: c_int,
    logger: Pointer,
) -> c_int {
    // SAFETY: these are NCCL's arguments.
    unsafe {
        init(Version::V5, context, mask, InitArguments { id, name, nodes, ranks, rank, logger })
    }
}

/// This plugin's handle and the other's, for a handle that NCCL has.
fn both(handle: Pointer) -> (Option<Handle>, Option<Pointer>) {
    match Handle::from_pointer(handle) {
        None if !handle.is_null() => {
            (next_plugin::get().and_then(|next| next.own_handle(handle)), Some(handle))
        }
        own => (own, None),
    }
}

fn their_context(context: Pointer) -> Pointer {
    let Some(own) = Handle::from_pointer(context) else { return context };
    communicators::get(own.communicator)
        .map_or(std::ptr::null_mut(), |each| each.next_context.load(Relaxed))
}

unsafe fn start(
    version: Version,
    context: Pointer,
    handle: *mut Pointer,
    descriptor: *const Descriptor,
) -> c_int {
    // SAFETY: these are NCCL's arguments.
    unsafe {
        let descriptor = Descriptor::read(descriptor, version);
        let own = guarded(|| {
            events::start(Handle::from_pointer(context)?, both(descriptor.parent).0, &descriptor)
        })
        .flatten();
        let theirs =
            next_plugin::get().and_then(|next| next.start(their_context(context), descriptor, own));
        *handle = theirs.or(own.map(Handle::pointer)).unwrap_or_default();
        if descriptor.kind & (GROUP | COLLECTIVE_API | TRANSFER_API) != 0 {
            update_mask();
        }
    }
    0
}

unsafe extern "C" fn start_v4(
    context: Pointer,
    handle: *mut Pointer,
    descriptor: *const Descriptor,
) -> c_int {
    // SAFETY: these are NCCL's arguments.
    unsafe { start(Version::V4, context, handle, descriptor) }
}

unsafe extern "C" fn start_v5(
    context: Pointer,
    handle: *mut Pointer,
    descriptor: *const Descriptor,
) -> c_int {
    // SAFETY: these are NCCL's arguments.
    unsafe { start(Version::V5, context, handle, descriptor) }
}

unsafe extern "C" fn stop(handle: Pointer) -> c_int {
    let (own, theirs) = both(handle);
    guarded(|| own.map(events::stop));
    // SAFETY: the handle is the other plugin's own.
    next_plugin::get()
        .zip(theirs)
        .map_or(0, |(next, theirs)| unsafe { (next.functions.stop)(theirs) })
}

unsafe extern "C" fn record_state(handle: Pointer, state: c_int, argument: *const u64) -> c_int {
    let (own, theirs) = both(handle);
    // SAFETY: the argument is a word or null, and the handle is the other plugin's own.
    unsafe {
        guarded(|| events::record_state(own?, state, argument.as_ref().copied()));
        next_plugin::get()
            .zip(theirs)
            .map_or(0, |(next, theirs)| (next.functions.record_state)(theirs, state, argument))
    }
}

unsafe extern "C" fn finalize(context: Pointer) -> c_int {
    let theirs = Some(their_context(context)).filter(|theirs| !theirs.is_null());
    guarded(|| {
        let identity = communicators::destroy(Handle::from_pointer(context)?.communicator)?;
        allocations::close(identity.account);
        let calls = communicators::get(identity.entry)?.calls.after(identity.after_call);
        if calls.iter().any(|call| call.state != CallState::Finished) {
            publisher::note_failure();
        }
        Some(())
    });
    // SAFETY: the context is the other plugin's own.
    next_plugin::get()
        .zip(theirs)
        .map_or(0, |(next, theirs)| unsafe { (next.functions.finalize)(theirs) })
}

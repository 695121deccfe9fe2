//! The profiler plugin that the job has without `watch`. NCCL loads only one, so events are passed on.
//!
//! NCCL keeps one handle for an event. It gets the other plugin's if that has made one, and a table
//! leads from there to this plugin's.

use std::ffi::{CString, c_int};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr};

use ringwright_telemetry::publisher::NEXT_PLUGIN_VARIABLE;

use crate::abi::{
    Descriptor, EventFunctions, InitArguments, InitV4, InitV5, Pointer, Table, Version, event,
};
use crate::handle::Handle;
use crate::loader;
use crate::plugin::warn;

const ENTRY_BITS: u32 = 16;
/// Each type of event, with the types for whose sake NCCL delivers it. Parts come before their wholes.
const ANCESTORS: [(u64, u64); 8] = [
    (event::PROXY_STEP, event::NET_PLUGIN),
    (event::PROXY_OP, event::PROXY_STEP),
    (event::COLLECTIVE, event::PROXY_OP | event::KERNEL_CHANNEL),
    (event::TRANSFER, event::PROXY_OP | event::KERNEL_CHANNEL),
    (event::GROUP, event::COLLECTIVE | event::TRANSFER),
    (event::COLLECTIVE_API, event::COLLECTIVE),
    (event::TRANSFER_API, event::TRANSFER),
    (
        event::GROUP_API,
        event::GROUP | event::COLLECTIVE_API | event::TRANSFER_API | event::KERNEL_LAUNCH,
    ),
];

#[derive(Clone, Copy)]
enum Init {
    V4(InitV4),
    V5(InitV5),
}

pub struct NextPlugin {
    init: Init,
    pub functions: EventFunctions,
    /// The version that NCCL speaks.
    version: Version,
    /// It may change this at any time.
    mask: AtomicI32,
    /// Pairs of its handles and this plugin's. A later pair replaces one that has the same place.
    handles: Box<[[AtomicPtr<std::ffi::c_void>; 2]]>,
}

static NEXT: OnceLock<Option<NextPlugin>> = OnceLock::new();

pub fn get() -> Option<&'static NextPlugin> {
    NEXT.get()?.as_ref()
}

/// As NCCL would find it.
fn open(name: Option<&str>) -> Option<Pointer> {
    let suffix = name.map(|name| format!("-{name}")).unwrap_or_default();
    let files = ["nccl", "rccl"].map(|library| format!("lib{library}-profiler{suffix}.so"));
    let paths = name
        .into_iter()
        .chain(files.iter().map(String::as_str))
        .filter_map(|path| CString::new(path).ok());
    // SAFETY: loading runs the library's initialisers, and NCCL would have loaded it.
    paths
        .map(|path| unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) })
        .find(|library| !library.is_null())
}

fn find(version: Version) -> Option<NextPlugin> {
    let name = std::env::var(NEXT_PLUGIN_VARIABLE).ok();
    if name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("none")) {
        return None;
    }
    let library = open(name.as_deref());
    let table = |symbol| loader::find(library?, symbol).filter(|&table| !loader::is_own(table));
    // Version 6 only adds events to version 5.
    let newer =
        table(c"ncclProfiler_v5").or(table(c"ncclProfiler_v6")).filter(|_| version == Version::V5);
    // SAFETY: these symbols are tables of their versions, and the library is never closed.
    let found = unsafe {
        let newer = newer
            .map(|table| &*table.cast::<Table<InitV5>>())
            .map(|table| (Init::V5(table.init), table.events));
        let older = table(c"ncclProfiler_v4").map(|table| &*table.cast::<Table<InitV4>>());
        newer.or(older.map(|table| (Init::V4(table.init), table.events)))
    };
    if found.is_none() && (name.is_some() || library.is_some()) {
        let name = name.unwrap_or("libnccl-profiler.so".into());
        warn(format_args!(
            "the profiler plugin {name:?} is left out: it does not load, or has no version from 4 to 6"
        ));
    }
    let (init, functions) = found?;
    let handles = (0..1 << ENTRY_BITS).map(|_| Default::default()).collect();
    Some(NextPlugin { init, functions, version, mask: 0.into(), handles })
}

pub fn load(version: Version) -> Option<&'static NextPlugin> {
    NEXT.get_or_init(|| find(version)).as_ref()
}

impl NextPlugin {
    pub fn mask(&self) -> u64 {
        self.mask.load(Relaxed) as u64
    }

    /// Returns its context, which is null if it has declined.
    ///
    /// # Safety
    /// The arguments are NCCL's.
    pub unsafe fn init(
        &self,
        InitArguments { id, name, nodes, ranks, rank, logger }: InitArguments,
    ) -> Pointer {
        let mut context = std::ptr::null_mut();
        let mask: *mut c_int = self.mask.as_ptr();
        // SAFETY: the caller's promise.
        let status = unsafe {
            match self.init {
                Init::V4(init) => {
                    init(&raw mut context, mask, name, id, nodes, ranks, rank, logger)
                }
                Init::V5(init) => {
                    init(&raw mut context, id, mask, name, nodes, ranks, rank, logger)
                }
            }
        };
        if status == 0 { context } else { std::ptr::null_mut() }
    }

    fn wants(&self, kind: u64) -> bool {
        let add = |mask, &(ancestor, parts): &(u64, u64)| {
            if mask & parts != 0 { mask | ancestor } else { mask }
        };
        let is_known = matches!(self.init, Init::V5(_)) || kind < event::GROUP_API;
        is_known && ANCESTORS.iter().fold(self.mask(), add) & kind != 0
    }

    fn entry(&self, handle: Pointer) -> &[AtomicPtr<std::ffi::c_void>; 2] {
        &self.handles
            [handle.addr().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - ENTRY_BITS)]
    }

    /// This plugin's handle for the event that has `theirs`.
    pub fn own_handle(&self, theirs: Pointer) -> Option<Handle> {
        let [key, own] = self.entry(theirs);
        (key.load(Acquire) == theirs).then(|| Handle::from_pointer(own.load(Relaxed)))?
    }

    /// Passes an event on, and returns the other plugin's handle if it has made one.
    ///
    /// # Safety
    /// The descriptor is NCCL's, and the context is the other plugin's.
    pub unsafe fn start(
        &self,
        context: Pointer,
        mut descriptor: Descriptor,
        own: Option<Handle>,
    ) -> Option<Pointer> {
        if context.is_null() || !self.wants(descriptor.kind) {
            return None;
        }
        let mut theirs = std::ptr::null_mut();
        // SAFETY: the event's type says which field the union has. Version 4's descriptor is the start of version 5's.
        unsafe {
            // Before version 5, a call is part of its group.
            if self.version == Version::V5 && matches!(self.init, Init::V4(_)) {
                descriptor.parent = match descriptor.kind {
                    event::COLLECTIVE => descriptor.body.collective.group,
                    event::TRANSFER => descriptor.body.transfer.group,
                    _ => descriptor.parent,
                };
            }
            if Handle::from_pointer(descriptor.parent).is_some() {
                descriptor.parent = std::ptr::null_mut();
            }
            (self.functions.start)(context, &raw mut theirs, &raw const descriptor);
        }
        let [key, value] = self.entry(Some(theirs).filter(|theirs| !theirs.is_null())?);
        if own.is_some() || key.load(Relaxed) == theirs {
            value.store(own.map_or(std::ptr::null_mut(), Handle::pointer), Relaxed);
            key.store(theirs, Release);
        }
        Some(theirs)
    }
}

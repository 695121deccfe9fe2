//! Versions 4 and 5 of NCCL's profiler interface, which cover its releases from 2.27 on.

use std::ffi::{c_char, c_int, c_void};

pub type Pointer = *mut c_void;

/// The types of event, each of which is a bit of the mask.
pub mod event {
    pub const GROUP: u64 = 1;
    pub const COLLECTIVE: u64 = 1 << 1;
    pub const TRANSFER: u64 = 1 << 2;
    pub const PROXY_OP: u64 = 1 << 3;
    pub const PROXY_STEP: u64 = 1 << 4;
    pub const KERNEL_CHANNEL: u64 = 1 << 6;
    pub const NET_PLUGIN: u64 = 1 << 7;
    pub const GROUP_API: u64 = 1 << 8;
    pub const COLLECTIVE_API: u64 = 1 << 9;
    pub const TRANSFER_API: u64 = 1 << 10;
    pub const KERNEL_LAUNCH: u64 = 1 << 11;
}

/// The state of a send step that has been handed to the network.
pub const STEP_IS_SENT: c_int = 9;
/// Its argument is the GPU's time.
pub const CHANNEL_HAS_ENDED: c_int = 22;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    V4,
    V5,
}

/// As version 5 has it. Version 4's is a word shorter, and its type is only the first byte.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub kind: u64,
    pub parent: Pointer,
    rank: c_int,
    pub body: Body,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union Body {
    pub collective: Collective,
    pub transfer: Transfer,
    pub proxy_op: ProxyOp,
    pub channel: KernelChannel,
    pub collective_api: CollectiveApi,
    pub transfer_api: TransferApi,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Collective {
    sequence: u64,
    pub function: *const c_char,
    buffers: [Pointer; 2],
    pub count: u64,
    pub root: c_int,
    pub data_type: *const c_char,
    pub channels: u8,
    warps: u8,
    pub algorithm: *const c_char,
    pub protocol: *const c_char,
    pub group: Pointer,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Transfer {
    pub function: *const c_char,
    buffer: Pointer,
    pub data_type: *const c_char,
    pub count: u64,
    pub peer: c_int,
    pub channels: u8,
    pub group: Pointer,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct ProxyOp {
    pub process: c_int,
    channel: u8,
    pub peer: c_int,
    steps: c_int,
    chunk_bytes: c_int,
    pub is_send: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct KernelChannel {
    pub channel: u8,
    pub nanoseconds: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CollectiveApi {
    pub function: *const c_char,
    pub count: u64,
    pub data_type: *const c_char,
    pub root: c_int,
    stream: Pointer,
    pub is_captured: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct TransferApi {
    pub function: *const c_char,
    pub count: u64,
    pub data_type: *const c_char,
    stream: Pointer,
    pub is_captured: u8,
}

const _: () = assert!(size_of::<Descriptor>() == 112);

impl Descriptor {
    /// # Safety
    /// `from` points to a descriptor of that version.
    pub unsafe fn read(from: *const Self, version: Version) -> Self {
        let bytes = size_of::<Self>() - if version == Version::V4 { 8 } else { 0 };
        // SAFETY: zeros are a valid descriptor, and the caller's has that many bytes.
        let mut copy: Self = unsafe {
            let mut copy = std::mem::zeroed::<Self>();
            std::ptr::copy_nonoverlapping(from.cast::<u8>(), (&raw mut copy).cast::<u8>(), bytes);
            copy
        };
        if version == Version::V4 {
            copy.kind &= 0xff;
        }
        copy
    }
}

/// The context, the mask, the name, the id, the nodes, the ranks, the rank and the logger.
pub type InitV4 = unsafe extern "C" fn(
    *mut Pointer,
    *mut c_int,
    *const c_char,
    u64,
    c_int,
    c_int,
    c_int,
    Pointer,
) -> c_int;
/// The same, but with the id before the mask.
pub type InitV5 = unsafe extern "C" fn(
    *mut Pointer,
    u64,
    *mut c_int,
    *const c_char,
    c_int,
    c_int,
    c_int,
    Pointer,
) -> c_int;

#[repr(C)]
pub struct Table<Init> {
    pub name: *const c_char,
    pub init: Init,
    pub events: EventFunctions,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct EventFunctions {
    pub start: unsafe extern "C" fn(Pointer, *mut Pointer, *const Descriptor) -> c_int,
    pub stop: unsafe extern "C" fn(Pointer) -> c_int,
    pub record_state: unsafe extern "C" fn(Pointer, c_int, *const u64) -> c_int,
    pub finalize: unsafe extern "C" fn(Pointer) -> c_int,
}

// SAFETY: the name is a constant.
unsafe impl<Init> Sync for Table<Init> {}

/// The arguments of either version's `init`, apart from the context and the mask.
#[derive(Clone, Copy)]
pub struct InitArguments {
    pub id: u64,
    pub name: *const c_char,
    pub nodes: c_int,
    pub ranks: c_int,
    pub rank: c_int,
    pub logger: Pointer,
}

/// # Safety
/// `text` is null, or a string that outlives the result.
pub unsafe fn text<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if text.is_null() { &[] } else { unsafe { std::ffi::CStr::from_ptr(text) }.to_bytes() }
}

//! Calling any library that has NCCL's C interface, so that a benchmark can time it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use ringwright_engine::comm::{CollArgs, P2pArgs};
use ringwright_engine::hal::StreamId;
use ringwright_types::operation::{Collective, DataType, NCCL_OPS, NCCL_TYPES};
use ringwright_types::{Address, Error, Rank, Result};

type Handle = *mut c_void;
type Stream = u64;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as release 2.17 has it. Later ones accept it.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

const UNDEFINED: c_int = c_int::MIN;

type Reducing =
    unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Handle, Stream) -> c_int;
type Rooted = Reducing;
type Plain = unsafe extern "C" fn(Address, Address, usize, c_int, Handle, Stream) -> c_int;
type Reduce =
    unsafe extern "C" fn(Address, Address, usize, c_int, c_int, c_int, Handle, Stream) -> c_int;
type PointToPoint = unsafe extern "C" fn(Address, usize, c_int, c_int, Handle, Stream) -> c_int;

/// It is never unloaded.
pub struct NcclLibrary {
    get_version: unsafe extern "C" fn(*mut c_int) -> c_int,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    get_last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *const Config) -> c_int,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    get_async_error: unsafe extern "C" fn(Handle, *mut c_int) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    all_reduce: Reducing,
    reduce_scatter: Reducing,
    all_gather: Plain,
    broadcast: Rooted,
    reduce: Reduce,
    send: PointToPoint,
    receive: PointToPoint,
    /// These three came with release 2.28.
    all_to_all: Option<Plain>,
    gather: Option<Rooted>,
    scatter: Option<Rooted>,
    /// Only Ringwright has it.
    transport: Option<unsafe extern "C" fn(Handle) -> *const c_char>,
}

/// # Safety
/// `text` is null or a C string.
unsafe fn owned(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

fn type_number(data_type: DataType) -> c_int {
    NCCL_TYPES.iter().position(|&known| known == data_type).map_or(-1, |index| index as c_int)
}

impl NcclLibrary {
    /// A path without a slash is looked for as the loader would.
    pub fn open(path: &Path) -> Result<Self> {
        let unusable = |error: libloading::Error| {
            let cause =
                std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
            Error::Unavailable(format!("cannot use {path:?}: {}", cause.escape_debug()))
        };
        // SAFETY: the user has named the library as one to run, and the types are NCCL's.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL).map_err(unusable)?;
            let library = std::mem::ManuallyDrop::new(library);
            macro_rules! required {
                ($name:literal) => {
                    *library.get($name).map_err(unusable)?
                };
            }
            macro_rules! optional {
                ($name:literal) => {
                    library.get($name).ok().map(|symbol| *symbol)
                };
            }
            Ok(Self {
                get_version: required!("ncclGetVersion"),
                get_error_string: required!("ncclGetErrorString"),
                get_last_error: required!("ncclGetLastError"),
                get_unique_id: required!("ncclGetUniqueId"),
                init: required!("ncclCommInitRankConfig"),
                destroy: required!("ncclCommDestroy"),
                get_async_error: required!("ncclCommGetAsyncError"),
                group_start: required!("ncclGroupStart"),
                group_end: required!("ncclGroupEnd"),
                all_reduce: required!("ncclAllReduce"),
                reduce_scatter: required!("ncclReduceScatter"),
                all_gather: required!("ncclAllGather"),
                broadcast: required!("ncclBroadcast"),
                reduce: required!("ncclReduce"),
                send: required!("ncclSend"),
                receive: required!("ncclRecv"),
                all_to_all: optional!("ncclAlltoAll"),
                gather: optional!("ncclGather"),
                scatter: optional!("ncclScatter"),
                transport: optional!("ringwrightInternalTransport"),
            })
        }
    }

    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both give C strings, and the second takes a null communicator.
        let (meaning, detail) = unsafe {
            (owned((self.get_error_string)(code)), owned((self.get_last_error)(ptr::null_mut())))
        };
        let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
        Err(Error::Driver(format!("{function} failed: {meaning}{detail}")))
    }

    /// Such as `2.32.7`.
    pub fn version(&self) -> Result<String> {
        let mut code = 0;
        // SAFETY: the pointer is to a local.
        self.check("ncclGetVersion", unsafe { (self.get_version)(&raw mut code) })?;
        Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
    }

    pub fn is_ringwright(&self) -> bool {
        self.transport.is_some()
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the pointer is to a local.
        self.check("ncclGetUniqueId", unsafe { (self.get_unique_id)(&raw mut id) })?;
        Ok(id)
    }

    /// Joins on the calling thread's GPU, and waits for the other ranks.
    pub fn join(
        &self,
        id: UniqueId,
        rank: Rank,
        ranks: u32,
        max_ctas: Option<u32>,
    ) -> Result<NcclCommunicator<'_>> {
        let config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: 21_700,
            blocking: UNDEFINED,
            cga_cluster_size: UNDEFINED,
            min_ctas: max_ctas.map_or(UNDEFINED, |_| 1),
            max_ctas: max_ctas.map_or(UNDEFINED, |count| count as c_int),
            net_name: ptr::null(),
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the pointers are to locals.
        let code = unsafe {
            (self.init)(&raw mut handle, ranks as c_int, id, rank as c_int, &raw const config)
        };
        self.check("ncclCommInitRankConfig", code)?;
        Ok(NcclCommunicator { library: self, handle, rank, ranks })
    }
}

/// Dropping it leaks it, since destroying one that has failed may never end.
pub struct NcclCommunicator<'a> {
    library: &'a NcclLibrary,
    handle: Handle,
    rank: Rank,
    ranks: u32,
}

impl NcclCommunicator<'_> {
    pub fn transport(&self) -> Option<String> {
        // SAFETY: the handle is live, and the result is a C string.
        self.library.transport.map(|transport| unsafe { owned(transport(self.handle)) })
    }

    pub fn status(&self) -> Result<()> {
        let mut state = 0;
        // SAFETY: the handle is live, and the pointer is to a local.
        let code = unsafe { (self.library.get_async_error)(self.handle, &raw mut state) };
        self.library.check("ncclCommGetAsyncError", code)?;
        self.library.check("a call", state)
    }

    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live, and is not used again.
        self.library.check("ncclCommDestroy", unsafe { (self.library.destroy)(self.handle) })
    }

    /// # Safety
    /// The buffers stay live until the stream is idle.
    pub unsafe fn enqueue(&self, arguments: &CollArgs, stream: StreamId) -> Result<()> {
        let Self { library, handle, .. } = *self;
        let CollArgs { operation, input, output, .. } = *arguments;
        let count = operation.count as usize;
        let kind = type_number(operation.data_type);
        let op =
            NCCL_OPS.iter().position(|&known| known == operation.op).map_or(-1, |at| at as c_int);
        let root = operation.root as c_int;
        // SAFETY: the handle is live, and the caller keeps the buffers until the stream is idle.
        let code = unsafe {
            let plain = |call: Plain| call(input, output, count, kind, handle, stream.0);
            let with =
                |call: Reducing, number| call(input, output, count, kind, number, handle, stream.0);
            match operation.collective {
                Collective::AllReduce => Some(with(library.all_reduce, op)),
                Collective::ReduceScatter => Some(with(library.reduce_scatter, op)),
                Collective::AllGather => Some(plain(library.all_gather)),
                Collective::Broadcast => Some(with(library.broadcast, root)),
                Collective::Reduce => {
                    Some((library.reduce)(input, output, count, kind, op, root, handle, stream.0))
                }
                Collective::AllToAll => library.all_to_all.map(plain),
                Collective::Gather => library.gather.map(|call| with(call, root)),
                Collective::Scatter => library.scatter.map(|call| with(call, root)),
                other => return Err(Error::Invalid(format!("NCCL's interface has no {other}"))),
            }
        };
        match code {
            Some(code) => library.check(operation.collective.name(), code),
            // SAFETY: the transfers are within the same buffers.
            None => unsafe { self.transfer(&self.as_transfers(arguments), stream) },
        }
    }

    /// An all-to-all, a gather or a scatter, as programs made them before release 2.28.
    fn as_transfers(&self, arguments: &CollArgs) -> Vec<P2pArgs> {
        let CollArgs { operation, input, output, .. } = *arguments;
        let mut transfers = Vec::new();
        for peer in 0..self.ranks {
            let block = u64::from(peer) * operation.block_bytes();
            let is_root = self.rank == operation.root;
            let is_peer_root = peer == operation.root;
            let (sent, received) = match operation.collective {
                Collective::Gather => {
                    (is_peer_root.then_some(input), is_root.then_some(output + block))
                }
                Collective::Scatter => {
                    (is_root.then_some(input + block), is_peer_root.then_some(output))
                }
                _ => (Some(input + block), Some(output + block)),
            };
            for (is_send, address) in [(true, sent), (false, received)] {
                transfers.extend(address.map(|address| P2pArgs {
                    is_send,
                    peer,
                    address,
                    count: operation.count,
                    data_type: operation.data_type,
                }));
            }
        }
        transfers
    }

    /// Enqueues sends and receives as one group.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    pub unsafe fn transfer(&self, transfers: &[P2pArgs], stream: StreamId) -> Result<()> {
        let Self { library, handle, .. } = *self;
        // SAFETY: as for `enqueue`.
        unsafe {
            library.check("ncclGroupStart", (library.group_start)())?;
            for &P2pArgs { is_send, peer, address, count, data_type } in transfers {
                let call = if is_send { library.send } else { library.receive };
                let kind = type_number(data_type);
                let code = call(address, count as usize, kind, peer as c_int, handle, stream.0);
                library.check("a send or a receive", code)?;
            }
            library.check("ncclGroupEnd", (library.group_end)())
        }
    }
}

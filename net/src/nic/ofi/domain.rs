//! A reliable libfabric endpoint on one NIC, with its registered memory and its operations.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::AsRawFd;
use std::{mem, ptr};

use ringwright_bindings::libfabric::{self as abi, Functions, fi_info, fid};
use ringwright_engine::hal::GpuFamily;
use ringwright_os::raw;
use ringwright_types::{Address, Error, Result};

use super::events;
use crate::nic::{Buffer, MemoryDesc};

/// `FI_ADDR_UNSPEC`, which bindgen cannot evaluate.
const ANY_PEER: u64 = u64::MAX;
/// These are of later releases than the bindings' headers.
const FI_MR_DMABUF: u64 = 1 << 40;
const FI_OPT_CUDA_API_PERMITTED: c_int = 10;
const COMPLETIONS: usize = 8192;
/// The event queue is read in one of this many passes.
const EVENT_INTERVAL: u32 = 1024;
const NAME_BYTES: usize = 256;

#[repr(C)]
struct DmaBufRange {
    descriptor: c_int,
    offset: u64,
    bytes: usize,
    start: *mut c_void,
}

/// Later releases have added fields, for which zeros do.
#[repr(C)]
struct MemoryAttributes {
    known: abi::fi_mr_attr,
    later: [u64; 8],
}

pub struct Library {
    pub functions: Functions,
    /// The version of the interface that is asked for.
    pub version: u32,
    pub has_dmabuf: bool,
}

pub fn refused(cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("libfabric: {cause}"))
}

/// An entry of a provider's table of functions.
fn provided<F>(function: Option<F>) -> Result<F> {
    function.ok_or_else(|| refused("the provider lacks a function that it must have"))
}

impl Library {
    pub fn check(&self, what: &str, status: c_int) -> Result<()> {
        if status >= 0 {
            return Ok(());
        }
        // SAFETY: `fi_strerror` gives a static string for any number.
        let cause = unsafe { CStr::from_ptr(self.functions.fi_strerror(-status)) };
        Err(refused(format!("{what} failed: {}", cause.to_string_lossy())))
    }
}

/// Registered memory as a peer reads it.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RemoteRange {
    pub address: u64,
    pub key: u64,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Send { peer: u64, tag: u64 },
    Receive { tag: u64 },
    Read { peer: u64, source: RemoteRange },
}

/// An operation that has been started. The provider may use this memory until it has ended.
#[repr(C)]
struct Context([u64; 8]);

struct Started {
    _context: Box<Context>,
    /// The length that has been received.
    result: Option<Result<u64>>,
    is_abandoned: bool,
}

struct Registration {
    region: *mut abi::fid_mr,
    bytes: u64,
    /// The address at which the provider's offsets start.
    start: Address,
    users: u32,
}

pub struct Domain {
    library: &'static Library,
    /// What to close, last first.
    opened: Vec<*mut fid>,
    domain: *mut abi::fid_domain,
    endpoint: *mut abi::fid_ep,
    vector: *mut abi::fid_av,
    queue: *mut abi::fid_cq,
    events: Option<*mut abi::fid_eq>,
    passes: u32,
    takes_dmabuf: bool,
    /// Whether the provider has refused to do without the GPU's driver.
    pub needs_driver: bool,
    registration_mode: u32,
    gpu: Option<(GpuFamily, u32)>,
    /// By their first addresses. Each connection registers the same pool.
    registrations: HashMap<Address, Registration>,
    last_key: u64,
    /// By the addresses of their contexts.
    operations: HashMap<usize, Started>,
    peers: HashMap<Vec<u8>, u64>,
    pub name: Vec<u8>,
}

// SAFETY: the domain is opened for one caller at a time, which `&mut self` ensures.
unsafe impl Send for Domain {}

impl Domain {
    /// # Safety
    /// `info` is one that `fi_getinfo` has given.
    pub unsafe fn open(
        library: &'static Library,
        info: *mut fi_info,
        gpu: Option<(GpuFamily, u32)>,
        takes_dmabuf: bool,
    ) -> Result<Self> {
        let none = ptr::null_mut();
        let mut own = Self {
            library,
            opened: Vec::new(),
            domain: ptr::null_mut(),
            endpoint: ptr::null_mut(),
            vector: ptr::null_mut(),
            queue: ptr::null_mut(),
            events: None,
            passes: 0,
            takes_dmabuf,
            needs_driver: false,
            registration_mode: 0,
            gpu,
            registrations: HashMap::new(),
            last_key: 0,
            operations: HashMap::new(),
            peers: HashMap::new(),
            name: vec![0; NAME_BYTES],
        };
        macro_rules! made {
            ($what:literal, $function:expr $(, $argument:expr)*) => {{
                let mut made = ptr::null_mut();
                library.check($what, $function($($argument,)* &raw mut made, none))?;
                own.opened.push(made.cast());
                made
            }};
        }
        // SAFETY: each object is used as its manual page says, after the call that made it succeeded.
        unsafe {
            let needs = &*(*info).domain_attr;
            own.registration_mode = needs.mr_mode as u32;
            let fabric =
                made!("opening the fabric", library.functions.fi_fabric, (*info).fabric_attr);
            own.events = events::open(fabric);
            own.opened.extend(own.events.map(|queue| queue.cast()));
            own.domain = made!(
                "opening the domain",
                provided((*(*fabric).ops).domain)?,
                fabric.cast(),
                info
            );
            let domain = own.domain;
            let operations = &*(*domain).ops;
            let mut vector = abi::fi_av_attr { type_: needs.av_type, ..Default::default() };
            let mut queue = abi::fi_cq_attr {
                size: COMPLETIONS,
                format: abi::FI_CQ_FORMAT_MSG,
                ..mem::zeroed()
            };
            own.vector = made!(
                "opening the address vector",
                provided(operations.av_open)?,
                domain,
                &raw mut vector
            );
            own.queue = made!(
                "opening the completion queue",
                provided(operations.cq_open)?,
                domain,
                &raw mut queue
            );
            own.endpoint =
                made!("opening the endpoint", provided(operations.endpoint)?, domain, info);
            own.enable()?;
        }
        Ok(own)
    }

    /// # Safety
    /// The endpoint, the vector and the queue are open.
    unsafe fn enable(&mut self) -> Result<()> {
        let library = self.library;
        let endpoint = self.endpoint.cast::<fid>();
        // SAFETY: as the caller promises.
        unsafe {
            let operations = &*(*endpoint).ops;
            if self.gpu.is_some() {
                // A copy by the driver could wait for the kernel that waits for it.
                let set_option = provided((*(*self.endpoint).ops).setopt)?;
                let level = abi::FI_OPT_ENDPOINT as c_int;
                let status = set_option(
                    endpoint,
                    level,
                    FI_OPT_CUDA_API_PERMITTED,
                    ptr::from_ref(&false).cast(),
                    1,
                );
                self.needs_driver = status == -libc::EOPNOTSUPP;
            }
            if let Some(events) = self.events {
                // A provider that refuses the queue has no use for one.
                provided(operations.bind)?(endpoint, events.cast(), 0);
            }
            let both = u64::from(abi::FI_SEND | abi::FI_RECV);
            library
                .check("binding", provided(operations.bind)?(endpoint, self.vector.cast(), 0))?;
            library
                .check("binding", provided(operations.bind)?(endpoint, self.queue.cast(), both))?;
            let enable = abi::FI_ENABLE as c_int;
            library.check(
                "enabling",
                provided(operations.control)?(endpoint, enable, ptr::null_mut()),
            )?;
            let mut length = self.name.len();
            let get_name = provided((*(*self.endpoint).cm).getname)?;
            let status = get_name(endpoint, self.name.as_mut_ptr().cast(), &raw mut length);
            self.name.truncate(length);
            library.check("naming the endpoint", status)
        }
    }

    /// The address by which the endpoint with this name is sent to.
    pub fn resolve(&mut self, name: &[u8]) -> Result<u64> {
        if let Some(&known) = self.peers.get(name) {
            return Ok(known);
        }
        let mut address = ANY_PEER;
        // A provider reads as many bytes as its own names have.
        let padded = [name, &[0; NAME_BYTES]].concat();
        // SAFETY: the vector is open, and both pointers outlive the call.
        let inserted = unsafe {
            let insert = provided((*(*self.vector).ops).insert)?;
            insert(self.vector, padded.as_ptr().cast(), 1, &raw mut address, 0, ptr::null_mut())
        };
        if inserted != 1 {
            return Err(refused("a peer's address is of another provider"));
        }
        self.peers.insert(name.into(), address);
        Ok(address)
    }

    /// Returns the memory's first address, by which the registration is known.
    ///
    /// # Safety
    /// The memory must stay live until it is deregistered.
    pub unsafe fn register(&mut self, memory: &MemoryDesc) -> Result<u64> {
        if let Some(known) = self.registrations.get_mut(&memory.address) {
            if known.bytes != memory.bytes {
                return Err(refused("memory has been reused while it was registered"));
            }
            known.users += 1;
            return Ok(memory.address);
        }
        self.last_key += 1;
        let range = abi::iovec {
            iov_base: raw::pointer(memory.address).cast(),
            iov_len: memory.bytes as usize,
        };
        // SAFETY: all zeros is a valid set of attributes.
        let mut attributes: MemoryAttributes = unsafe { mem::zeroed() };
        let known = &mut attributes.known;
        known.mr_iov = &raw const range;
        known.iov_count = 1;
        known.access = (abi::FI_SEND | abi::FI_RECV | abi::FI_READ | abi::FI_REMOTE_READ).into();
        known.requested_key = self.last_key;
        if let Some((family, number)) = self.gpu.filter(|_| memory.is_on_gpu) {
            known.iface =
                if family == GpuFamily::Hip { abi::FI_HMEM_ROCR } else { abi::FI_HMEM_CUDA };
            known.device.cuda = number as c_int;
        }
        let dmabuf =
            memory.dmabuf.filter(|_| self.library.has_dmabuf && self.takes_dmabuf).map(|dmabuf| {
                DmaBufRange {
                    descriptor: dmabuf.descriptor.as_raw_fd(),
                    offset: memory.address - dmabuf.range.start,
                    bytes: memory.bytes as usize,
                    start: raw::pointer(dmabuf.range.start).cast(),
                }
            });
        // SAFETY: as the caller promises. With the flag, the pointer is to a dma-buf's range.
        let region = unsafe {
            let by_dmabuf = dmabuf.as_ref().and_then(|dmabuf| {
                let known =
                    abi::fi_mr_attr { mr_iov: ptr::from_ref(dmabuf).cast(), ..attributes.known };
                self.register_with(&MemoryAttributes { known, later: [0; _] }, FI_MR_DMABUF).ok()
            });
            // Without a dma-buf, the NIC's driver needs the GPU's peer-memory module.
            by_dmabuf.map_or_else(|| self.register_with(&attributes, 0), Ok)?
        };
        let start =
            if self.registration_mode & abi::FI_MR_VIRT_ADDR != 0 { 0 } else { memory.address };
        let registration = Registration { region, bytes: memory.bytes, start, users: 1 };
        self.registrations.insert(memory.address, registration);
        Ok(memory.address)
    }

    /// # Safety
    /// The attributes describe live memory.
    unsafe fn register_with(
        &self,
        attributes: &MemoryAttributes,
        flags: u64,
    ) -> Result<*mut abi::fid_mr> {
        let library = self.library;
        let mut region = ptr::null_mut();
        // SAFETY: as the caller promises.
        unsafe {
            let register = provided((*(*self.domain).mr).regattr)?;
            let status = register(
                self.domain.cast(),
                ptr::from_ref(attributes).cast(),
                flags,
                &raw mut region,
            );
            library.check("registering memory", status)?;
            if self.registration_mode & abi::FI_MR_ENDPOINT != 0 {
                let operations = &*(*region).fid.ops;
                let status = provided(operations.bind)?(region.cast(), self.endpoint.cast(), 0);
                library.check("binding memory", status)?;
                let status = provided(operations.control)?(
                    region.cast(),
                    abi::FI_ENABLE as c_int,
                    ptr::null_mut(),
                );
                library.check("enabling memory", status)?;
            }
        }
        Ok(region)
    }

    pub fn deregister(&mut self, registration: u64) {
        let Some(known) = self.registrations.get_mut(&registration) else { return };
        known.users -= 1;
        if known.users == 0 {
            // SAFETY: the region is open, and is closed once.
            unsafe { close(known.region.cast()) };
            self.registrations.remove(&registration);
        }
    }

    pub fn remote_range(&self, buffer: &Buffer) -> RemoteRange {
        let Registration { region, start, .. } = self.registrations[&buffer.registration];
        // SAFETY: the region is open.
        RemoteRange { address: buffer.address - start, key: unsafe { (*region).key } }
    }

    /// Returns the operation's number, or `None` if it must be tried again.
    ///
    /// # Safety
    /// The buffer is registered, and is the provider's until the operation has ended.
    pub unsafe fn start(&mut self, operation: Operation, buffer: &Buffer) -> Result<Option<usize>> {
        let mut context = Box::new(Context([0; _]));
        let own: *mut c_void = (&raw mut *context).cast();
        let data: *mut c_void = raw::pointer(buffer.address).cast();
        let bytes = buffer.bytes as usize;
        let endpoint = self.endpoint;
        // SAFETY: as the caller promises. The context is kept until the operation has ended.
        let (what, status) = unsafe {
            let local = (*self.registrations[&buffer.registration].region).mem_desc;
            match operation {
                Operation::Send { peer, tag } => {
                    let send = provided((*(*endpoint).tagged).send)?;
                    ("sending", send(endpoint, data, bytes, local, peer, tag, own))
                }
                Operation::Receive { tag } => {
                    let receive = provided((*(*endpoint).tagged).recv)?;
                    ("receiving", receive(endpoint, data, bytes, local, ANY_PEER, tag, 0, own))
                }
                Operation::Read { peer, source: RemoteRange { address, key } } => {
                    let read = provided((*(*endpoint).rma).read)?;
                    ("reading", read(endpoint, data, bytes, local, peer, address, key, own))
                }
            }
        };
        if status == -(abi::FI_EAGAIN as isize) {
            return Ok(None);
        }
        self.library.check(what, status as c_int)?;
        let number = own.expose_provenance();
        self.operations
            .insert(number, Started { _context: context, result: None, is_abandoned: false });
        Ok(Some(number))
    }

    /// Returns an operation's result once, when it has ended.
    pub fn take_result(&mut self, number: usize) -> Option<Result<u64>> {
        self.operations.get(&number)?.result.as_ref()?;
        self.operations.remove(&number)?.result
    }

    pub fn abandon(&mut self, number: usize) {
        if self.take_result(number).is_some() {
            return;
        }
        self.operations.entry(number).and_modify(|started| started.is_abandoned = true);
        // SAFETY: the endpoint is open. An operation that cannot be cancelled just goes on.
        unsafe {
            if let Some(cancel) = (*(*self.endpoint).ops).cancel {
                cancel(self.endpoint.cast(), ptr::with_exposed_provenance_mut(number));
            }
        }
    }

    /// Notes the results of the operations that have ended. The error is one that belongs to none.
    pub fn progress(&mut self) -> Result<()> {
        while let Some((context, result)) = self.next_completion()? {
            match self.operations.get_mut(&context.addr()) {
                Some(started) if started.is_abandoned => {
                    _ = self.operations.remove(&context.addr())
                }
                Some(started) => started.result = Some(result),
                None => _ = result?,
            }
        }
        self.passes = (self.passes + 1) % EVENT_INTERVAL;
        let events = self.events.filter(|_| self.passes == 0);
        // SAFETY: the queue is open.
        let error = events.and_then(|queue| unsafe { events::next_error(queue) });
        self.library.check("the endpoint", error.unwrap_or(0))
    }

    fn next_completion(&mut self) -> Result<Option<(*mut c_void, Result<u64>)>> {
        // SAFETY: the queue is open and has this format. Later releases add a word to a failure.
        unsafe {
            let operations = &*(*self.queue).ops;
            let mut done: abi::fi_cq_msg_entry = mem::zeroed();
            let status = provided(operations.read)?(self.queue, (&raw mut done).cast(), 1);
            if status == 1 {
                return Ok(Some((done.op_context, Ok(done.len as u64))));
            }
            if status == -(abi::FI_EAGAIN as isize) {
                return Ok(None);
            }
            if status != -(abi::FI_EAVAIL as isize) {
                return self.library.check("reading completions", status as c_int).map(|()| None);
            }
            let mut failed: [abi::fi_cq_err_entry; 2] = mem::zeroed();
            if provided(operations.readerr)?(self.queue, failed.as_mut_ptr(), 0) <= 0 {
                return Ok(None);
            }
            let result = self.library.check("a transfer", -failed[0].err.abs().max(1));
            Ok(Some((failed[0].op_context, result.map(|()| 0))))
        }
    }
}

/// # Safety
/// The object is open, and is not used again.
unsafe fn close(object: *mut fid) {
    // SAFETY: as the caller promises.
    unsafe {
        if let Some(close) = (*(*object).ops).close {
            close(object);
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        for &object in self.opened.iter().rev() {
            // SAFETY: each is closed once, before what it was made from.
            unsafe { close(object) };
        }
    }
}

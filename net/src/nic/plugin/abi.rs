//! Versions 9 to 11 of the interface of NCCL's net plugins, behind one set of calls.

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::ptr::null_mut;

use parking_lot::Mutex;
use ringwright_os::libraries::Library;
use ringwright_types::{Error, Result};

pub const HANDLE_BYTES: usize = 128;
/// The kinds of memory, as bits of `Properties::memory_kinds`.
pub const HOST_MEMORY: c_int = 1;
pub const GPU_MEMORY: c_int = 2;
pub const DMABUF: c_int = 4;

pub type Object = *mut c_void;
type Out<T> = *mut T;
type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
type Profiler = unsafe extern "C" fn(Out<Object>, c_int, Object, i64, Object) -> c_int;

/// Version 11 has added the last field, and earlier ones leave it alone.
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub pci_path: *const c_char,
    guid: u64,
    pub memory_kinds: c_int,
    registration_is_global: c_int,
    pub forces_flush: c_int,
    pub megabits: c_int,
    port: c_int,
    latency: f32,
    max_connections: c_int,
    max_grouped_receives: c_int,
    /// Any but 0 needs code of the plugin's own in the kernels.
    pub offload: c_int,
    offload_version: c_int,
    merged_devices: [c_int; 5],
    max_p2p_bytes: usize,
    max_collective_bytes: usize,
    max_multi_request_size: c_int,
}

#[repr(C)]
struct Config {
    traffic_class: c_int,
}

/// The entries whose types differ between versions are kept without one.
#[repr(C)]
pub struct Table {
    name: *const c_char,
    init: *const c_void,
    pub devices: unsafe extern "C" fn(Out<c_int>) -> c_int,
    pub get_properties: unsafe extern "C" fn(c_int, Out<Properties>) -> c_int,
    listen: *const c_void,
    connect: *const c_void,
    pub accept: unsafe extern "C" fn(Object, Out<Object>, Out<Object>) -> c_int,
    pub register: unsafe extern "C" fn(Object, Object, usize, c_int, Out<Object>) -> c_int,
    pub register_dmabuf: Option<
        unsafe extern "C" fn(Object, Object, usize, c_int, u64, c_int, Out<Object>) -> c_int,
    >,
    pub deregister: unsafe extern "C" fn(Object, Object) -> c_int,
    send: *const c_void,
    receive: *const c_void,
    pub flush: unsafe extern "C" fn(
        Object,
        c_int,
        Out<Object>,
        Out<c_int>,
        Out<Object>,
        Out<Object>,
    ) -> c_int,
    pub test: unsafe extern "C" fn(Object, Out<c_int>, Out<c_int>) -> c_int,
    pub close_sender: unsafe extern "C" fn(Object) -> c_int,
    pub close_receiver: unsafe extern "C" fn(Object) -> c_int,
    pub close_listener: unsafe extern "C" fn(Object) -> c_int,
}

/// An initialised plugin. It is never unloaded.
pub struct Plugin {
    pub name: String,
    pub table: &'static Table,
    version: u32,
    context: Object,
}

// SAFETY: NCCL too calls a plugin from several threads, and one at a time for each connection.
unsafe impl Send for Plugin {}
// SAFETY: as above.
unsafe impl Sync for Plugin {}

/// A plugin's result is only a number. Its latest warning says what has gone wrong.
static LAST_WARNING: Mutex<Option<String>> = Mutex::new(None);

/// Stable Rust cannot define a variadic function. On x86-64 and Arm, Linux passes the integers and
/// pointers of one as it passes named ones, so this hands as many on as a warning usually has.
#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn log(
    level: c_int,
    _flags: c_ulong,
    _file: *const c_char,
    _line: c_int,
    format: *const c_char,
    first: usize,
    second: usize,
    third: usize,
    fourth: usize,
    fifth: usize,
    sixth: usize,
) {
    const WARNING: c_int = 2;
    if level != WARNING {
        return;
    }
    // SAFETY: the format is a string, and is expanded only if all of its arguments are at hand.
    let warning = unsafe {
        let pattern = text(format);
        let mut expanded = [0; 512];
        if pattern.matches(['%', '*']).count() <= 6 {
            let room = expanded.len();
            let start = expanded.as_mut_ptr();
            libc::snprintf(start, room, format, first, second, third, fourth, fifth, sixth);
            text(start)
        } else {
            pattern
        }
    };
    *LAST_WARNING.lock() = Some(warning);
}

unsafe extern "C" fn profile(_: Out<Object>, _: c_int, _: Object, _: i64, _: Object) -> c_int {
    0
}

/// # Safety
/// `name` is null or a C string.
pub unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}

/// Calls an entry that has no type in the table, with the types that its version gives it.
macro_rules! call {
    ($entry:expr, $($argument:expr => $type:ty),+) => {
        std::mem::transmute::<*const c_void, unsafe extern "C" fn($($type),+) -> c_int>($entry)(
            $($argument),+
        )
    };
}

impl Plugin {
    /// Takes the newest version that both sides have.
    pub fn initialise(library: &Library) -> Result<Self> {
        let table_of = |version: u32| {
            // SAFETY: the symbol is a table of that version, which starts as `Table` does.
            let table = unsafe { library.get::<*const Table>(format!("ncclNetPlugin_v{version}")) };
            // SAFETY: the library is never unloaded.
            Some((version, unsafe { table.ok()?.as_ref() }?))
        };
        let (version, table) = (9..=11).rev().find_map(table_of).ok_or_else(|| {
            Error::Unavailable("the net plugin has none of the versions 9 to 11".into())
        })?;
        // SAFETY: the arguments are those of each version. See `log` for its type.
        unsafe {
            let mut plugin = Self { name: text(table.name), table, version, context: null_mut() };
            let logger = std::mem::transmute::<*const (), Logger>(log as *const ());
            let mut config = NO_TRAFFIC_CLASS;
            let status = match version {
                9 => call!(table.init, logger => Logger),
                10 => call!(table.init, logger => Logger, profile => Profiler),
                _ => call!(
                    table.init,
                    &raw mut plugin.context => Out<Object>,
                    0 => u64,
                    &raw mut config => Out<Config>,
                    logger => Logger,
                    profile => Profiler
                ),
            };
            plugin.check("starting", status).map(|()| plugin)
        }
    }

    pub fn check(&self, what: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let warning = LAST_WARNING.lock().take().map(|warning| format!(": {warning}"));
        Err(Error::Unavailable(format!(
            "the net plugin {}: {what} failed with NCCL's error {status}{}",
            self.name,
            warning.unwrap_or_default()
        )))
    }

    pub fn listen(&self, device: c_int, handle: &mut [u8; HANDLE_BYTES]) -> Result<Object> {
        let entry = self.table.listen;
        let handle: Object = handle.as_mut_ptr().cast();
        let mut listener = null_mut();
        let out = &raw mut listener;
        // SAFETY: the arguments are those of each version.
        let status = unsafe {
            if self.version >= 11 {
                call!(entry, self.context => Object, device => c_int, handle => Object, out => Out<Object>)
            } else {
                call!(entry, device => c_int, handle => Object, out => Out<Object>)
            }
        };
        self.check("listening", status).map(|()| listener)
    }

    /// Returns null until the connection is made. The plugin keeps its state in the handle.
    pub fn connect(&self, device: c_int, handle: &mut [u8; HANDLE_BYTES]) -> Result<Object> {
        let entry = self.table.connect;
        let handle: Object = handle.as_mut_ptr().cast();
        let mut config = NO_TRAFFIC_CLASS;
        let mut sender = null_mut();
        let mut for_kernels = null_mut();
        let out = &raw mut sender;
        let unused = &raw mut for_kernels;
        // SAFETY: the arguments are those of each version.
        let status = unsafe {
            match self.version {
                9 => {
                    call!(entry, device => c_int, handle => Object, out => Out<Object>, unused => Out<Object>)
                }
                10 => call!(
                    entry,
                    device => c_int,
                    &raw mut config => Out<Config>,
                    handle => Object,
                    out => Out<Object>,
                    unused => Out<Object>
                ),
                _ => call!(
                    entry,
                    self.context => Object,
                    device => c_int,
                    handle => Object,
                    out => Out<Object>,
                    unused => Out<Object>
                ),
            }
        };
        self.check("connecting", status).map(|()| sender)
    }

    /// Returns the request, or null if it must be tried again.
    ///
    /// # Safety
    /// The range is within the registration, which is the connection's.
    pub unsafe fn send(
        &self,
        connection: Object,
        data: Object,
        bytes: usize,
        registration: Object,
    ) -> Result<Object> {
        let entry = self.table.send;
        let mut request = null_mut();
        let out = &raw mut request;
        // SAFETY: the arguments are those of each version.
        let status = unsafe {
            if self.version >= 10 {
                call!(
                    entry,
                    connection => Object,
                    data => Object,
                    bytes => usize,
                    0 => c_int,
                    registration => Object,
                    null_mut() => Object,
                    out => Out<Object>
                )
            } else {
                call!(
                    entry,
                    connection => Object,
                    data => Object,
                    bytes => usize,
                    0 => c_int,
                    registration => Object,
                    out => Out<Object>
                )
            }
        };
        self.check("sending", status).map(|()| request)
    }

    /// Returns the request, or null if it must be tried again.
    ///
    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn receive(
        &self,
        connection: Object,
        mut data: Object,
        mut bytes: usize,
        mut registration: Object,
    ) -> Result<Object> {
        let entry = self.table.receive;
        // A request that starts as 1 would tell the plugin that its completion is optional.
        let mut request = null_mut();
        let mut tag = 0;
        let mut for_profiler = null_mut();
        // SAFETY: the arguments are those of each version, with arrays of one.
        let status = unsafe {
            if self.version >= 10 {
                call!(
                    entry,
                    connection => Object,
                    1 => c_int,
                    &raw mut data => Out<Object>,
                    &raw mut bytes => Out<usize>,
                    &raw mut tag => Out<c_int>,
                    &raw mut registration => Out<Object>,
                    &raw mut for_profiler => Out<Object>,
                    &raw mut request => Out<Object>
                )
            } else {
                call!(
                    entry,
                    connection => Object,
                    1 => c_int,
                    &raw mut data => Out<Object>,
                    &raw mut bytes => Out<usize>,
                    &raw mut tag => Out<c_int>,
                    &raw mut registration => Out<Object>,
                    &raw mut request => Out<Object>
                )
            }
        };
        self.check("receiving", status).map(|()| request)
    }
}

/// A plugin reads the variables for its traffic class itself.
const NO_TRAFFIC_CLASS: Config = Config { traffic_class: -1 };

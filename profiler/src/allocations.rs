//! The GPU memory that NCCL takes from CUDA's driver, by the communicator that it is for.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use parking_lot::Mutex;

use crate::abi::{self, Pointer};
use crate::plugin::guarded;
use crate::python;

/// Allocations are charged to an account, which a communicator takes over when NCCL announces it.
pub type Account = u64;

const NO_ACCOUNT: Account = 0;
const MOST_BLOCKS: usize = 1 << 18;
/// `CU_MEM_LOCATION_TYPE_DEVICE`, in the third word of an allocation's properties.
const ON_DEVICE: c_int = 1;

/// Whose allocations a thread makes.
#[derive(Clone, Copy)]
pub enum Owner {
    Nobody,
    /// The program, through `ncclMemAlloc`.
    Program,
    /// A communicator that is being made at this line.
    Creating(Account, &'static str),
    Communicator(Account),
}

#[derive(Clone, Copy)]
pub struct Block {
    pub account: Account,
    pub bytes: u64,
    pub is_on_host: bool,
    /// Whether it came after the communicator was announced, as the buffers of connections do.
    pub is_for_connections: bool,
    references: u64,
}

/// A handle of `cuMemCreate`'s, or an address of `cuMemAlloc`'s.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Handle(u64),
    Address(u64),
}

static BLOCKS: Mutex<BTreeMap<Key, Block>> = Mutex::new(BTreeMap::new());

thread_local! {
    static OWNER: Cell<Owner> = const { Cell::new(Owner::Nobody) };
}

pub fn owner() -> Owner {
    OWNER.get()
}

pub fn set_owner(owner: Owner) {
    OWNER.set(owner);
}

fn new_account() -> Account {
    static LAST: AtomicU64 = AtomicU64::new(NO_ACCOUNT);
    LAST.fetch_add(1, Relaxed) + 1
}

impl Owner {
    pub fn creating_here() -> Self {
        Self::Creating(new_account(), python::call_site())
    }

    /// One call may make several communicators, each on a thread of its own.
    pub fn of_new_thread(self) -> Option<Self> {
        match self {
            Self::Nobody | Self::Program => None,
            Self::Creating(_, site) => Some(Self::Creating(new_account(), site)),
            Self::Communicator(_) => Some(self),
        }
    }
}

/// Gives the communicator that this thread is making its account, and the line that made it.
pub fn take_over() -> (Account, &'static str) {
    let (account, site) = match owner() {
        Owner::Creating(account, site) => (account, site),
        _ => (new_account(), python::call_site()),
    };
    set_owner(Owner::Communicator(account));
    (account, site)
}

pub fn blocks() -> Vec<Block> {
    BLOCKS.lock().values().copied().collect()
}

/// In case the driver has freed some in a way that is not hooked.
pub fn close(account: Account) {
    BLOCKS.lock().retain(|_, block| block.account != account);
}

fn add(key: Key, bytes: u64, is_on_host: bool) {
    let (account, is_for_connections) = match owner() {
        Owner::Program => return,
        Owner::Nobody => (NO_ACCOUNT, false),
        Owner::Creating(account, _) => (account, false),
        Owner::Communicator(account) => (account, true),
    };
    let mut blocks = BLOCKS.lock();
    if blocks.len() < MOST_BLOCKS {
        blocks.insert(key, Block { account, bytes, is_on_host, is_for_connections, references: 1 });
    }
}

fn count_references(key: Key, change: i64) {
    let mut blocks = BLOCKS.lock();
    let Some(block) = blocks.get_mut(&key) else { return };
    block.references = block.references.saturating_add_signed(change);
    if block.references == 0 {
        blocks.remove(&key);
    }
}

/// Defines a function that calls the driver's, and then runs `$after` if that has succeeded.
macro_rules! hook {
    ($name:ident, $real:ident, ($($argument:ident: $type:ty),*), $after:expr) => {
        static $real: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: a hook is handed out only once its driver's function is known, and on success
            // that has filled in its outputs.
            unsafe {
                let real = std::mem::transmute::<Pointer, unsafe extern "C" fn($($type),*) -> c_int>($real.load(Relaxed));
                let status = real($($argument),*);
                if status == 0 {
                    guarded(|| $after);
                }
                status
            }
        }
    };
}

hook!(
    create,
    CREATE,
    (handle: *mut u64, bytes: u64, properties: *const c_int, flags: u64),
    add(Key::Handle(*handle), bytes, *properties.add(2) != ON_DEVICE)
);
hook!(retain, RETAIN, (handle: *mut u64, address: Pointer), count_references(Key::Handle(*handle), 1));
hook!(release, RELEASE, (handle: u64), count_references(Key::Handle(handle), -1));
hook!(allocate, ALLOCATE, (address: *mut u64, bytes: u64), add(Key::Address(*address), bytes, false));
hook!(free, FREE, (address: u64), count_references(Key::Address(address), -1));
hook!(
    look_up,
    LOOK_UP,
    (name: *const c_char, found: *mut Pointer, version: c_int, flags: u64),
    *found = hook(abi::text(name), *found, Some(version))
);
hook!(
    look_up_v2,
    LOOK_UP_V2,
    (name: *const c_char, found: *mut Pointer, version: c_int, flags: u64, outcome: Pointer),
    *found = hook(abi::text(name), *found, Some(version))
);

/// `version` is that of CUDA for `cuGetProcAddress`, whose names have no suffix, and `None` for `dlsym`.
fn hook_of(name: &[u8], version: Option<c_int>) -> Option<(&'static AtomicPtr<c_void>, Pointer)> {
    Some(match (name, version) {
        (b"cuGetProcAddress_v2", _) | (b"cuGetProcAddress", Some(12_000..)) => {
            (&LOOK_UP_V2, look_up_v2 as *mut _)
        }
        (b"cuGetProcAddress", _) => (&LOOK_UP, look_up as *mut _),
        (b"cuMemCreate", _) => (&CREATE, create as *mut _),
        (b"cuMemRetainAllocationHandle", _) => (&RETAIN, retain as *mut _),
        (b"cuMemRelease", _) => (&RELEASE, release as *mut _),
        (b"cuMemAlloc_v2", _) | (b"cuMemAlloc", Some(3020..)) => (&ALLOCATE, allocate as *mut _),
        (b"cuMemFree_v2", _) | (b"cuMemFree", Some(3020..)) => (&FREE, free as *mut _),
        _ => return None,
    })
}

pub fn is_hooked(name: &[u8]) -> bool {
    hook_of(name, None).is_some()
}

/// What NCCL is given in place of the driver's function `real`.
pub fn hook(name: &[u8], real: Pointer, version: Option<c_int>) -> Pointer {
    let Some((known, hook)) = hook_of(name, version).filter(|_| !real.is_null()) else {
        return real;
    };
    // The driver may have several addresses for one function, and the first serves for all.
    let _ = known.compare_exchange(std::ptr::null_mut(), real, Relaxed, Relaxed);
    hook
}

//! The loader, its GPUs, and objects that destroy themselves.

use std::ptr;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use ringwright_bindings::level_zero::{self as abi, Functions, Handle, ze_result_t};
use ringwright_os::libraries;
use ringwright_types::{Error, Result};

/// Calls the loader, and gives the [`Status`].
macro_rules! status {
    ($ze:expr, $function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: objects are live ones that the loader gave out, and pointers are to locals that
        // outlive the call or to ranges that the `Device` contract makes valid.
        $crate::level_zero::driver::Status(stringify!($function), unsafe { ($ze.$function)($($argument),*) })
    };
}
pub(super) use status;

macro_rules! call {
    ($($call:tt)+) => { $crate::level_zero::driver::status!($($call)+).check() };
}
pub(super) use call;

/// Calls a function whose last parameter is an object, which the other function destroys.
macro_rules! make {
    ($ze:expr, $function:ident($($argument:expr),*), $destroy:ident) => {{
        let mut object = 0;
        $crate::level_zero::driver::call!($ze, $function($($argument,)* &raw mut object))
            .map(|()| $crate::level_zero::driver::Owned(object, $ze.$destroy))
    }};
}
pub(super) use make;

/// A structure of this kind, with these fields and zeros.
macro_rules! structure {
    ($name:ident: $kind:ident $(, $field:ident = $value:expr)* $(,)?) => {{
        let mut made = abi::$name::default();
        made.stype = abi::$kind;
        $(made.$field = $value;)*
        made
    }};
}
pub(super) use structure;

/// A function's name, and what it has returned.
#[derive(Clone, Copy)]
#[must_use]
pub struct Status(pub &'static str, pub ze_result_t);

impl Status {
    pub fn is_out_of_memory(self) -> bool {
        matches!(
            self.1,
            abi::ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY | abi::ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
        )
    }

    pub fn check(self) -> Result<()> {
        let reason = match self.1 {
            0 => return Ok(()),
            _ if self.is_out_of_memory() => "out of memory",
            abi::ZE_RESULT_ERROR_DEVICE_LOST => "the device is lost",
            abi::ZE_RESULT_ERROR_MODULE_BUILD_FAILURE => "the driver cannot build the kernels",
            abi::ZE_RESULT_ERROR_UNINITIALIZED => "no driver has a GPU",
            abi::ZE_RESULT_ERROR_UNSUPPORTED_FEATURE => "the driver does not support it",
            abi::ZE_RESULT_ERROR_INVALID_ARGUMENT => "invalid argument",
            _ => "see ze_result_t",
        };
        Err(Error::Driver(format!("{} failed: {reason} (Level Zero error {:#x})", self.0, self.1)))
    }
}

pub struct Owned(pub Handle, pub unsafe extern "C" fn(Handle) -> ze_result_t);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `make` has paired the object with its function, and its owner has let it finish.
        unsafe { (self.1)(self.0) };
    }
}

/// The answers of a function that first counts them.
pub fn listed<T>(
    blank: impl Fn() -> T,
    ask: impl Fn(*mut u32, *mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut count = 0;
    ask(&raw mut count, ptr::null_mut())?;
    let mut all: Vec<_> = (0..count).map(|_| blank()).collect();
    ask(&raw mut count, all.as_mut_ptr())?;
    all.truncate(count as usize);
    Ok(all)
}

pub struct Gpu {
    pub ze: &'static Functions,
    pub driver: Handle,
    pub device: Handle,
    pub name: String,
    pub uuid: u128,
    /// A larger allocation has to ask for it.
    pub usual_limit: u64,
}

fn discover() -> Result<Vec<Gpu>> {
    let missing = || Error::Driver("its loader (libze_loader.so.1) is not installed".into());
    let (_, library) = libraries::load(libraries::LEVEL_ZERO, None).ok_or_else(missing)?;
    // SAFETY: the library is the loader, whose functions have the types of its header.
    let ze = unsafe { Functions::from_library(library) }
        .map_err(|error| Error::Driver(libraries::cause(&error)))?;
    let ze = &*Box::leak(Box::new(ze));
    let mut gpus = Vec::new();
    call!(ze, zeInit(abi::ZE_INIT_FLAG_GPU_ONLY))?;
    for driver in listed(|| 0, |count, all| call!(ze, zeDriverGet(count, all)))? {
        for device in listed(|| 0, |count, all| call!(ze, zeDeviceGet(driver, count, all)))? {
            let mut facts = structure!(ze_device_properties_t: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES);
            call!(ze, zeDeviceGetProperties(device, &raw mut facts))?;
            let name = String::from_utf8_lossy(bytemuck::cast_slice(&facts.name))
                .split('\0')
                .take(1)
                .collect();
            let uuid = u128::from_be_bytes(facts.uuid.id);
            let usual_limit = facts.maxMemAllocSize;
            let gpu = Gpu { ze, driver, device, name, uuid, usual_limit };
            if facts.type_ == abi::ZE_DEVICE_TYPE_GPU {
                gpus.push(gpu);
            }
        }
    }
    if gpus.is_empty() { Err(Error::Driver("no GPU is visible".into())) } else { Ok(gpus) }
}

pub fn gpus() -> Result<&'static [Gpu]> {
    static ALL: OnceLock<Result<Vec<Gpu>>> = OnceLock::new();
    let unavailable = |cause| Error::Unavailable(format!("Level Zero is not available: {cause}"));
    ALL.get_or_init(discover).as_deref().map_err(unavailable)
}

impl Gpu {
    /// A driver's GPUs share one, since an address means nothing in another.
    pub fn context(&self) -> Result<Arc<Owned>> {
        static LIVE: Mutex<Vec<(Handle, Weak<Owned>)>> = Mutex::new(Vec::new());
        let mut live = LIVE.lock();
        live.retain(|each| each.1.strong_count() > 0);
        if let Some(known) =
            live.iter().filter(|each| each.0 == self.driver).find_map(|each| each.1.upgrade())
        {
            return Ok(known);
        }
        let description = structure!(ze_context_desc_t: ZE_STRUCTURE_TYPE_CONTEXT_DESC);
        let context = Arc::new(make!(
            self.ze,
            zeContextCreate(self.driver, &raw const description),
            zeContextDestroy
        )?);
        live.push((self.driver, Arc::downgrade(&context)));
        Ok(context)
    }

    pub fn memory_bytes(&self) -> Result<u64> {
        let blank = || structure!(ze_device_memory_properties_t: ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES);
        let all = listed(blank, |count, all| {
            call!(self.ze, zeDeviceGetMemoryProperties(self.device, count, all))
        })?;
        Ok(all.iter().map(|memory| memory.totalSize).sum())
    }

    /// The number of the group of queues that run kernels.
    pub fn compute_queues(&self) -> Result<u32> {
        let blank = || structure!(ze_command_queue_group_properties_t: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
        let ask = |count, all| {
            call!(self.ze, zeDeviceGetCommandQueueGroupProperties(self.device, count, all))
        };
        let computes = |group: &abi::ze_command_queue_group_properties_t| {
            group.flags & abi::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0
        };
        let number = listed(blank, ask)?.iter().position(computes);
        number
            .map(|number| number as u32)
            .ok_or_else(|| Error::Unavailable(format!("{} runs no kernels", self.name)))
    }

    pub fn can_reach(&self, peer: &Self) -> bool {
        let mut can = 0;
        self.driver == peer.driver
            && call!(self.ze, zeDeviceCanAccessPeer(self.device, peer.device, &raw mut can)).is_ok()
            && can != 0
    }

    /// Atomics between two GPUs mean Xe Link, or one card.
    pub fn is_linked_to(&self, peer: &Self) -> bool {
        let mut link =
            structure!(ze_device_p2p_properties_t: ZE_STRUCTURE_TYPE_DEVICE_P2P_PROPERTIES);
        self.can_reach(peer)
            && call!(self.ze, zeDeviceGetP2PProperties(self.device, peer.device, &raw mut link))
                .is_ok()
            && link.flags & abi::ZE_DEVICE_P2P_PROPERTY_FLAG_ATOMICS != 0
    }
}

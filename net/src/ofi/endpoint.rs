//! A reliable libfabric endpoint, with registered slots to send from and to receive into.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use ringwright_bindings::libfabric::{self as abi, Functions, fi_info, fid};
use ringwright_types::{Error, Result};

pub const LIBRARY: &str = "libfabric.so.1";
/// The version of libfabric's interface that is asked for, 1.9.
const VERSION: u32 = (1 << 16) | 9;
/// `FI_ADDR_UNSPEC`, which bindgen cannot evaluate.
const NO_ADDRESS: u64 = u64::MAX;
pub const SLOT_BYTES: usize = 64 << 10;
pub const SLOTS: usize = 96;
/// Providers that need no special hardware.
const SOFTWARE: [&str; 7] = ["tcp", "net", "udp", "sockets", "shm", "sm2", "lnx"];

#[repr(C, align(64))]
struct Slot {
    /// A provider's own, while an operation lasts.
    context: [u8; 64],
    bytes: [u8; SLOT_BYTES],
}

/// Which of the machine's NICs to use.
pub struct NicChoice<'a> {
    /// NICs are dealt out by this number.
    pub position: usize,
    /// The interface for a provider that needs no special hardware, if one will do.
    pub interface: Option<&'a str>,
}

/// It lasts as long as the process, once it is open.
pub struct OfiEndpoint {
    library: &'static Functions,
    /// What to close, last first, if opening fails.
    opened: Vec<*mut fid>,
    endpoint: *mut abi::fid_ep,
    vector: *mut abi::fid_av,
    queue: *mut abi::fid_cq,
    registration: *mut c_void,
    slots: *mut Slot,
    pub name: Vec<u8>,
}

// SAFETY: the domain is opened for one caller at a time, which `&mut self` ensures.
unsafe impl Send for OfiEndpoint {}

/// An entry of a provider's table of functions.
fn provided<F>(function: Option<F>) -> Result<F> {
    function.ok_or_else(|| refused("the provider lacks a function that it must have"))
}

fn refused(cause: impl std::fmt::Display) -> Error {
    Error::Unavailable(format!("libfabric: {cause}"))
}

/// # Safety
/// `name` is null or a C string.
unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}

impl NicChoice<'_> {
    /// Of providers and domains, best first.
    fn pick(&self, offers: &[(String, String)]) -> Option<usize> {
        let is_software = |provider: &str| provider.split(';').any(|part| SOFTWARE.contains(&part));
        let Some((best, _)) = offers.iter().find(|offer| !is_software(&offer.0)) else {
            return offers.iter().position(|offer| Some(&*offer.1) == self.interface);
        };
        let is_first = |&at: &usize| offers[at].0 == *best && !offers[..at].contains(&offers[at]);
        let nics: Vec<_> = (0..offers.len()).filter(is_first).collect();
        Some(nics[self.position % nics.len()])
    }
}

impl OfiEndpoint {
    pub fn open(choice: &NicChoice) -> Result<Self> {
        // SAFETY: the symbols have these types, and the library is never unloaded. `fi_dupinfo` gives
        // zeroed hints with all their parts, and the list lives until it is freed.
        unsafe {
            let library = &*Box::leak(Box::new(Functions::new(LIBRARY).map_err(refused)?));
            let mut port = Self {
                library,
                opened: Vec::new(),
                endpoint: ptr::null_mut(),
                vector: ptr::null_mut(),
                queue: ptr::null_mut(),
                registration: ptr::null_mut(),
                slots: Box::into_raw(Box::<[Slot]>::new_zeroed_slice(SLOTS).assume_init()).cast(),
                name: vec![0; 256],
            };
            let hints =
                library.fi_dupinfo(ptr::null()).as_mut().ok_or_else(|| refused("no memory"))?;
            let mut list = ptr::null_mut();
            hints.caps = abi::FI_MSG.into();
            hints.mode = abi::FI_CONTEXT | abi::FI_CONTEXT2;
            (*hints.ep_attr).type_ = abi::FI_EP_RDM;
            (*hints.ep_attr).max_msg_size = SLOT_BYTES;
            (*hints.domain_attr).threading = abi::FI_THREAD_DOMAIN;
            (*hints.domain_attr).mr_mode = (abi::FI_MR_LOCAL
                | abi::FI_MR_VIRT_ADDR
                | abi::FI_MR_ALLOCATED
                | abi::FI_MR_PROV_KEY
                | abi::FI_MR_ENDPOINT) as c_int;
            let status =
                library.fi_getinfo(VERSION, ptr::null(), ptr::null(), 0, hints, &raw mut list);
            library.fi_freeinfo(hints);
            port.check("finding a provider", status)?;
            let all: Vec<_> = std::iter::successors(Some(list), |&info| {
                Some((*info).next).filter(|next| !next.is_null())
            })
            // EFA's first offer takes only one packet, and before release 2.6 it ignores the hint.
            .filter(|&info| (*(*info).ep_attr).max_msg_size >= SLOT_BYTES)
            .collect();
            let names = |&info: &*mut fi_info| {
                (text((*(*info).fabric_attr).prov_name), text((*(*info).domain_attr).name))
            };
            let chosen = choice.pick(&all.iter().map(names).collect::<Vec<_>>());
            let opened = chosen
                .ok_or_else(|| refused("no provider has a NIC here"))
                .and_then(|at| port.assemble(all[at]));
            library.fi_freeinfo(list);
            opened.map(|()| port)
        }
    }

    /// # Safety
    /// `info` is one that `fi_getinfo` has given.
    unsafe fn assemble(&mut self, info: *mut fi_info) -> Result<()> {
        let none = ptr::null_mut();
        macro_rules! made {
            ($what:literal, $function:expr $(, $argument:expr)*) => {{
                let mut made = ptr::null_mut();
                self.check($what, $function($($argument,)* &raw mut made, none))?;
                self.opened.push(made.cast());
                made
            }};
        }
        // SAFETY: each object is used as its manual page says, after the call that made it succeeded.
        unsafe {
            let fabric = made!("opening the fabric", self.library.fi_fabric, (*info).fabric_attr);
            let domain = made!(
                "opening the domain",
                provided((*(*fabric).ops).domain)?,
                fabric.cast(),
                info
            );
            let operations = &*(*domain).ops;
            let needs = &*(*info).domain_attr;
            let mut vector = abi::fi_av_attr { type_: needs.av_type, ..Default::default() };
            let mut queue =
                abi::fi_cq_attr { size: 4 * SLOTS, format: abi::FI_CQ_FORMAT_MSG, ..mem::zeroed() };
            self.vector = made!(
                "opening the address vector",
                provided(operations.av_open)?,
                domain.cast(),
                &raw mut vector
            );
            self.queue = made!(
                "opening the completion queue",
                provided(operations.cq_open)?,
                domain.cast(),
                &raw mut queue
            );
            self.endpoint =
                made!("opening the endpoint", provided(operations.endpoint)?, domain.cast(), info);
            let own = self.endpoint.cast::<fid>();
            let both = u64::from(abi::FI_SEND | abi::FI_RECV);
            self.check("binding", provided((*(*own).ops).bind)?(own, self.vector.cast(), 0))?;
            self.check("binding", provided((*(*own).ops).bind)?(own, self.queue.cast(), both))?;
            self.check(
                "enabling",
                provided((*(*own).ops).control)?(own, abi::FI_ENABLE as c_int, none),
            )?;
            let start = self.slots.cast();
            let bytes = SLOTS * size_of::<Slot>();
            let region = made!(
                "registering memory",
                provided((*(*domain).mr).reg)?,
                domain.cast(),
                start,
                bytes,
                both,
                0,
                1,
                0
            );
            if needs.mr_mode & abi::FI_MR_ENDPOINT as c_int != 0 {
                let of_region = &*(*region).fid.ops;
                self.check("binding memory", provided(of_region.bind)?(region.cast(), own, 0))?;
                self.check(
                    "enabling memory",
                    provided(of_region.control)?(region.cast(), abi::FI_ENABLE as c_int, none),
                )?;
            }
            let mut length = self.name.len();
            let named = provided((*(*self.endpoint).cm).getname)?(
                own,
                self.name.as_mut_ptr().cast(),
                &raw mut length,
            );
            self.registration = (*region).mem_desc;
            self.name.truncate(length);
            self.check("naming the endpoint", named)
        }
    }

    fn check(&self, what: &str, status: c_int) -> Result<()> {
        if status >= 0 {
            return Ok(());
        }
        // SAFETY: `fi_strerror` gives a static string for any number.
        let cause = unsafe { text(self.library.fi_strerror(-status)) };
        Err(refused(format!("{what} failed: {cause}")))
    }

    /// Whether the operation was taken; if not, it can be tried again.
    fn is_taken(&self, what: &str, status: isize) -> Result<bool> {
        if status == -(abi::FI_EAGAIN as isize) {
            Ok(false)
        } else {
            self.check(what, status as c_int).map(|()| true)
        }
    }

    fn slot(&self, slot: usize) -> *mut Slot {
        assert!(slot < SLOTS);
        self.slots.wrapping_add(slot)
    }

    /// Only for a slot that no operation has.
    pub fn bytes(&mut self, slot: usize) -> &mut [u8; SLOT_BYTES] {
        // SAFETY: the slot is within the allocation, and the provider is not using it.
        unsafe { &mut (*self.slot(slot)).bytes }
    }

    /// The address by which another port's name is sent to.
    pub fn resolve(&mut self, name: &[u8]) -> Result<u64> {
        let mut address = NO_ADDRESS;
        // A provider reads as many bytes as its own names have.
        let padded = [name, &[0; 256]].concat();
        // SAFETY: the vector is open, and both pointers outlive the call.
        let inserted = unsafe {
            provided((*(*self.vector).ops).insert)?(
                self.vector,
                padded.as_ptr().cast(),
                1,
                &raw mut address,
                0,
                ptr::null_mut(),
            )
        };
        if inserted == 1 {
            Ok(address)
        } else {
            Err(refused("a peer's address is of another provider"))
        }
    }

    pub fn receive(&mut self, slot: usize) -> Result<bool> {
        let start = self.bytes(slot).as_mut_ptr().cast();
        let context = self.slot(slot).cast();
        // SAFETY: the slot is registered, and is not touched until its completion.
        let status = unsafe {
            provided((*(*self.endpoint).msg).recv)?(
                self.endpoint,
                start,
                SLOT_BYTES,
                self.registration,
                NO_ADDRESS,
                context,
            )
        };
        self.is_taken("receiving", status)
    }

    /// It completes when the bytes are in the peer's slot.
    pub fn send(&mut self, slot: usize, length: usize, to: u64) -> Result<bool> {
        let part = abi::iovec {
            iov_base: self.bytes(slot).as_mut_ptr().cast(),
            iov_len: length.min(SLOT_BYTES),
        };
        let desc = &raw mut self.registration;
        let context = self.slot(slot).cast();
        let message = abi::fi_msg {
            msg_iov: &raw const part,
            desc,
            iov_count: 1,
            addr: to,
            context,
            data: 0,
        };
        // SAFETY: as for `receive`; the provider copies the message's description.
        let status = unsafe {
            provided((*(*self.endpoint).msg).sendmsg)?(
                self.endpoint,
                &raw const message,
                u64::from(abi::FI_COMPLETION | abi::FI_DELIVERY_COMPLETE),
            )
        };
        self.is_taken("sending", status)
    }

    /// A slot whose operation has ended, and the length of what it has received. The outer error is
    /// one that belongs to no operation.
    pub fn completion(&mut self) -> Result<Option<(usize, Result<usize>)>> {
        // SAFETY: the queue is open and has this format. Later releases add a word to a failure.
        let (context, result) = unsafe {
            let operations = &*(*self.queue).ops;
            let mut done: abi::fi_cq_msg_entry = mem::zeroed();
            let mut failed: [abi::fi_cq_err_entry; 2] = mem::zeroed();
            let status = provided(operations.read)?(self.queue, (&raw mut done).cast(), 1);
            if status == 1 {
                (done.op_context, Ok(done.len))
            } else if status != -(abi::FI_EAVAIL as isize) {
                return self.is_taken("reading completions", status).map(|_| None);
            } else if provided(operations.readerr)?(self.queue, failed.as_mut_ptr(), 0) > 0 {
                let status = -failed[0].err.abs().max(1);
                (failed[0].op_context, self.check("a transfer", status).map(|()| 0))
            } else {
                return Ok(None);
            }
        };
        let slot = context.addr().wrapping_sub(self.slots.addr()) / size_of::<Slot>();
        if slot < SLOTS { Ok(Some((slot, result))) } else { result.map(|_| None) }
    }
}

impl Drop for OfiEndpoint {
    fn drop(&mut self) {
        // SAFETY: each is open and is closed once, before what it was made from; `open` made the slots.
        unsafe {
            for &object in self.opened.iter().rev() {
                if let Some(close) = (*(*object).ops).close {
                    close(object);
                }
            }
            drop(Box::from_raw(ptr::slice_from_raw_parts_mut(self.slots, SLOTS)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_is_dealt_out_and_software_follows_the_interface() {
        let offers = [
            ("tcp;ofi_rxm", "lo"),
            ("verbs;ofi_rxm", "mlx5_0"),
            ("verbs;ofi_rxm", "mlx5_0"),
            ("verbs;ofi_rxm", "mlx5_1"),
            ("tcp", "eth0"),
        ]
        .map(|(provider, domain)| (provider.into(), domain.into()));
        assert_eq!(
            [0, 1, 2].map(|position| NicChoice { position, interface: None }.pick(&offers)),
            [1, 3, 1].map(Some)
        );
        let software = [offers[0].clone(), offers[4].clone()];
        assert_eq!(
            [Some("eth0"), None]
                .map(|interface| NicChoice { position: 0, interface }.pick(&software)),
            [Some(1), None]
        );
    }
}

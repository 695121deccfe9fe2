//! The functions that this library defines in others' place when it is preloaded.
//!
//! NCCL gets the driver's functions through `dlsym`, so that is where its allocations are hooked.
//! Its functions that make communicators, and `pthread_create`, say whose an allocation is.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::Pointer;
use crate::allocations::{self, Owner};
use crate::loader;

/// `ncclInvalidUsage`.
const INVALID_USAGE: c_int = 5;

/// Defines a function that calls `$choose` with its own first two arguments and its return address,
/// and then jumps to the result. So it needs no signature, and `dlsym` still sees its real caller.
macro_rules! redirect {
    ($name:ident, $choose:path) => {
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            std::arch::naked_asm!(
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                "mov rdx, [rsp + 56]",
                "call {choose}",
                "mov r11, rax",
                "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "jmp r11",
                choose = sym $choose,
            )
        }

        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-80]!",
                "stp x0, x1, [sp, #16]; stp x2, x3, [sp, #32]; stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]",
                "mov x2, x30",
                "bl {choose}",
                "mov x16, x0",
                "ldp x0, x1, [sp, #16]; ldp x2, x3, [sp, #32]; ldp x4, x5, [sp, #48]; ldp x6, x7, [sp, #64]",
                "ldp x29, x30, [sp], #80",
                "br x16",
                choose = sym $choose,
            )
        }
    };
}

redirect!(dlsym, choose_dlsym);

/// Only NCCL's own lookups are hooked, so the program's allocations stay as they are.
unsafe extern "C" fn choose_dlsym(_: Pointer, name: *const c_char, caller: Pointer) -> Pointer {
    let is_nccl = |path: &CStr| {
        path.to_bytes()
            .rsplit(|&byte| byte == b'/')
            .next()
            .is_some_and(|file| file.starts_with(b"libnccl."))
    };
    // SAFETY: `dlsym` is given a string.
    let is_hooked = allocations::is_hooked(unsafe { crate::abi::text(name) });
    if is_hooked && loader::library_at(caller).is_some_and(is_nccl) {
        hooking_dlsym as unsafe extern "C" fn(Pointer, *const c_char) -> Pointer as Pointer
    } else {
        loader::real_dlsym() as Pointer
    }
}

unsafe extern "C" fn hooking_dlsym(library: Pointer, name: *const c_char) -> Pointer {
    // SAFETY: these are the arguments that `dlsym` was given.
    unsafe { allocations::hook(crate::abi::text(name), loader::real_dlsym()(library, name), None) }
}

extern "C" fn missing() -> c_int {
    INVALID_USAGE
}

/// The definition that the caller would have got without this library.
fn next_definition(name: &CStr, caller: Pointer) -> Pointer {
    let libraries =
        loader::library_at(caller).into_iter().chain(loader::NCCL_NAMES).filter_map(loader::loaded);
    let mut found = [libc::RTLD_NEXT]
        .into_iter()
        .chain(libraries)
        .filter_map(|library| loader::find(library, name));
    found
        .find(|&function| !loader::is_own(function))
        .unwrap_or(missing as extern "C" fn() -> c_int as Pointer)
}

/// Defines NCCL's functions that make communicators. Each first opens an account for its thread.
macro_rules! creating {
    ($($name:ident),*) => {$(
        const _: () = {
            extern "C" fn choose(_: Pointer, _: Pointer, caller: Pointer) -> Pointer {
                crate::plugin::guarded(|| allocations::set_owner(Owner::creating_here()));
                let name = concat!(stringify!($name), "\0").as_bytes();
                next_definition(CStr::from_bytes_with_nul(name).unwrap_or_default(), caller)
            }
            redirect!($name, choose);
        };
    )*};
}

creating!(ncclCommInitRank, ncclCommInitRankConfig, ncclCommInitRankScalable);
creating!(ncclCommInitAll, ncclCommSplit, ncclCommShrink);

type MemAlloc = unsafe extern "C" fn(Pointer, usize) -> c_int;

thread_local! {
    static REAL_MEM_ALLOC: Cell<Pointer> = const { Cell::new(std::ptr::null_mut()) };
}

redirect!(ncclMemAlloc, choose_mem_alloc);

extern "C" fn choose_mem_alloc(_: Pointer, _: Pointer, caller: Pointer) -> Pointer {
    REAL_MEM_ALLOC.set(next_definition(c"ncclMemAlloc", caller));
    allocate_for_the_program as MemAlloc as Pointer
}

unsafe extern "C" fn allocate_for_the_program(address: Pointer, bytes: usize) -> c_int {
    let earlier = allocations::owner();
    allocations::set_owner(Owner::Program);
    // SAFETY: this thread has just found the function, and the arguments are the caller's.
    let status =
        unsafe { std::mem::transmute::<Pointer, MemAlloc>(REAL_MEM_ALLOC.get())(address, bytes) };
    allocations::set_owner(earlier);
    status
}

/// A thread may be cancelled or exit early, which unwinds through it.
type ThreadMain = unsafe extern "C-unwind" fn(Pointer) -> Pointer;
type PthreadCreate = unsafe extern "C" fn(Pointer, Pointer, ThreadMain, Pointer) -> c_int;

unsafe extern "C-unwind" fn start_with_owner(start: Pointer) -> Pointer {
    // SAFETY: `pthread_create` has boxed these for this thread alone.
    let (owner, main, argument) =
        *unsafe { Box::from_raw(start.cast::<(Owner, ThreadMain, Pointer)>()) };
    allocations::set_owner(owner);
    // SAFETY: these are the program's own arguments.
    unsafe { main(argument) }
}

/// NCCL allocates from threads that it starts for a communicator, so they inherit an owner.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: Pointer,
    attributes: Pointer,
    main: ThreadMain,
    argument: Pointer,
) -> c_int {
    // A lookup takes the loader's lock, which a thread that waits for this one may hold.
    static REAL: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
    if REAL.load(Relaxed).is_null() {
        let Some(real) = loader::find(libc::RTLD_NEXT, c"pthread_create") else {
            return libc::ENOSYS;
        };
        REAL.store(real, Relaxed);
    }
    // SAFETY: that is the function's type, and the arguments are the caller's.
    unsafe {
        let real = std::mem::transmute::<Pointer, PthreadCreate>(REAL.load(Relaxed));
        let Some(owner) = allocations::owner().of_new_thread() else {
            return real(thread, attributes, main, argument);
        };
        let start = Box::into_raw(Box::new((owner, main, argument)));
        let status = real(thread, attributes, start_with_owner, start.cast());
        if status != 0 {
            drop(Box::from_raw(start));
        }
        status
    }
}

//! Hooks on the life of the process: its forks, its exit, and SIGTERM.

use std::ffi::c_int;
use std::io::Read;
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

/// The interrupted thread may hold a lock that the last words need.
const MAX_WAIT_MS: u32 = 2000;

struct Installed {
    earlier: libc::sigaction,
    process: u32,
    pipe_writer: c_int,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();
static HAS_RUN: AtomicBool = AtomicBool::new(false);

extern "C" fn handle(signal: c_int) {
    let Some(Installed { earlier, process, pipe_writer }) = INSTALLED.get() else { return };
    // SAFETY: all of these may be called in a signal handler. A forked child has no speaker.
    unsafe {
        if *process == std::process::id() && libc::write(*pipe_writer, c"".as_ptr().cast(), 1) == 1
        {
            let waiting = (0..MAX_WAIT_MS).take_while(|_| !HAS_RUN.load(Ordering::Acquire));
            for _ in waiting {
                let _ = libc::poll(ptr::null_mut(), 0, 1);
            }
        }
        libc::sigaction(signal, earlier, ptr::null_mut());
        libc::raise(signal);
    }
}

/// Like [`std::process::id`], but without a system call, so that every call can check for a fork.
pub fn process_id() -> u32 {
    static KNOWN: AtomicU32 = AtomicU32::new(0);
    static HANDLER: Once = Once::new();
    extern "C" fn in_forked_child() {
        KNOWN.store(std::process::id(), Ordering::Relaxed);
    }
    HANDLER.call_once(|| {
        in_forked_child();
        // SAFETY: the handler is in a library that is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
    });
    KNOWN.load(Ordering::Relaxed)
}

/// Has `handler` run when the process exits in an orderly way, and in its forked children too.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is in a library that is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// Has `speak` run on a thread of its own at the first SIGTERM. Call it once.
pub fn precede_with(speak: fn()) -> std::io::Result<()> {
    let (mut pipe_reader, pipe_writer) = std::io::pipe()?;
    std::thread::Builder::new().name("ringwright-term".into()).spawn(move || {
        if let Ok(()) = pipe_reader.read_exact(&mut [0]) {
            speak();
        }
        HAS_RUN.store(true, Ordering::Release);
    })?;
    // SAFETY: zeros are a valid action, and the handler is in a library that is never unloaded.
    unsafe {
        let (mut earlier, mut own) = mem::zeroed::<(libc::sigaction, libc::sigaction)>();
        own.sa_sigaction = handle as extern "C" fn(c_int) as usize;
        own.sa_flags = libc::SA_RESTART;
        libc::sigaction(libc::SIGTERM, ptr::null(), &raw mut earlier);
        if INSTALLED
            .set(Installed {
                earlier,
                process: std::process::id(),
                pipe_writer: pipe_writer.into_raw_fd(),
            })
            .is_ok()
        {
            libc::sigaction(libc::SIGTERM, &raw const own, ptr::null_mut());
        }
    }
    Ok(())
}

//! Hooks on the life of the process: its forks, its exit, and SIGTERM.

use std::ffi::c_int;
use std::io::Read;
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Once, OnceLock};
use std::{mem, ptr};

use parking_lot::Mutex;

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

/// A process that has ended and not been waited for is not alive.
pub fn is_alive(process: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{process}/stat"));
    // The state follows the name, which may hold anything.
    status.is_ok_and(|status| {
        status.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
    })
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> std::io::Result<()> {
    // SAFETY: zeros are a valid set. A new thread inherits the mask, and the caller's is put back.
    unsafe {
        let (mut all, mut earlier) = mem::zeroed::<(libc::sigset_t, libc::sigset_t)>();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut earlier);
        let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const earlier, ptr::null_mut());
        spawned.map(drop)
    }
}

/// Has `handler` run when the process exits in an orderly way, and in its forked children too.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is in a library that is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// Has `speak` run on a thread of its own at the first SIGTERM, which then takes its usual course.
pub fn precede_with(speak: fn()) -> std::io::Result<()> {
    static SPEAKERS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());
    let mut speakers = SPEAKERS.lock();
    speakers.push(speak);
    if speakers.len() > 1 {
        return Ok(());
    }
    let (mut pipe_reader, pipe_writer) = std::io::pipe()?;
    spawn_without_signals("ringwright-term", move || {
        if let Ok(()) = pipe_reader.read_exact(&mut [0]) {
            let speakers = SPEAKERS.lock().clone();
            speakers.iter().for_each(|speak| speak());
        }
        HAS_RUN.store(true, Ordering::Release);
    })?;
    // SAFETY: zeros are a valid action, and the handler is in a library that is never unloaded.
    unsafe {
        let (mut earlier, mut own) = mem::zeroed::<(libc::sigaction, libc::sigaction)>();
        own.sa_sigaction = handle as extern "C" fn(c_int) as usize;
        libc::sigaction(libc::SIGTERM, ptr::null(), &raw mut earlier);
        if earlier.sa_sigaction == libc::SIG_IGN {
            return Ok(());
        }
        // Python's handlers run only once a system call is interrupted.
        own.sa_flags = earlier.sa_flags & (libc::SA_RESTART | libc::SA_ONSTACK);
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

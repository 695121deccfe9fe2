//! What the sockets need of the process: enough descriptors, and care at forks and at the exit.

use std::io;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A bit for each descriptor that a forked child must not keep. Linux allows 2²⁰ by default.
static WATCHED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

/// A socket whose end tells other processes of this one's death. A forked child, such as a data
/// loader, would keep it open.
pub struct Unforked<S: AsRawFd>(S);

impl<S: AsRawFd> Unforked<S> {
    pub fn new(socket: S) -> Self {
        let number = socket.as_raw_fd() as usize;
        WATCHED.get(number / 64).map(|bits| bits.fetch_or(1 << (number % 64), Ordering::Relaxed));
        Self(socket)
    }
}

impl<S: AsRawFd> Deref for Unforked<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsRawFd> Drop for Unforked<S> {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        WATCHED
            .get(number / 64)
            .map(|bits| bits.fetch_and(!(1 << (number % 64)), Ordering::Relaxed));
    }
}

/// The numbers stay taken, so that the child cannot close somebody else's file through them.
unsafe extern "C" fn in_forked_child() {
    let mut null = None;
    for (first, word) in (0..).step_by(64).zip(&WATCHED) {
        // Reading first spares the child a copy of every page.
        if word.load(Ordering::Relaxed) == 0 {
            continue;
        }
        let bits = word.swap(0, Ordering::Relaxed);
        for number in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit) {
            // SAFETY: these calls are safe after a fork, and the descriptor is listed as ours.
            unsafe {
                // Closing first leaves room for `open` in a process that has run out.
                libc::close(number);
                let flags = libc::O_RDWR | libc::O_CLOEXEC;
                let opened = *null.get_or_insert_with(|| libc::open(c"/dev/null".as_ptr(), flags));
                libc::dup3(opened, number, libc::O_CLOEXEC);
            }
        }
    }
}

pub fn install_fork_handler() {
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(in_forked_child)) };
}

/// The root has a connection to every process, and the usual soft limit is only 1,024.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // The old limit may do, and running out is reported when it happens.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// What this process has run out of, if that is what the error means.
pub fn shortage(error: &io::Error) -> Option<String> {
    match error.raw_os_error()? {
        libc::EMFILE => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            Some(format!("has run out of file descriptors (`ulimit -n` is {limit})"))
        }
        libc::ENFILE | libc::ENOBUFS | libc::ENOMEM => Some(format!("lacks resources: {error}")),
        _ => None,
    }
}

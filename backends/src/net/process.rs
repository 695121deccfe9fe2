//! What forks and exits must do for the sockets.

use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};

/// A bit for each descriptor that a forked child must not keep.
static WATCHED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; _];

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
    // SAFETY: these calls are safe after a fork, and touch only descriptors that are listed as ours.
    unsafe {
        let nothing = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        for (first, bits) in (0..).step_by(64).zip(&WATCHED) {
            let bits = bits.swap(0, Ordering::Relaxed);
            (0..64)
                .filter(|bit| bits >> bit & 1 == 1)
                .for_each(|bit| _ = libc::dup3(nothing, first + bit, libc::O_CLOEXEC));
        }
        libc::close(nothing);
    }
}

pub fn install_handlers(at_exit: extern "C" fn()) {
    // SAFETY: both handlers are functions of this library, which is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_forked_child));
        libc::atexit(at_exit);
    }
}

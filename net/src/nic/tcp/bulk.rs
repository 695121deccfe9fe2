//! Bulk data over several sockets, which take the transfers in turn. Both ends know each size.
//!
//! The proxy copies small transfers itself, since waking a thread takes longer. When much is
//! queued, helper threads copy for all sockets at once.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringwright_os::raw;
use ringwright_types::{Address, Error, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::without_waiting;
use crate::nic::{Buffer, Connection, MemoryDesc};
use crate::tx::Socket;

/// With this much queued on a connection, helpers take its sockets.
const HELPED_BYTES: u64 = 384 << 10;
const MAX_HELPERS: usize = 8;
/// How long a helper waits for its socket before it looks at the others'.
const TURN: Duration = Duration::from_micros(200);

/// One socket with its transfers.
struct Stripe {
    socket: Socket,
    is_sender: bool,
    queued: Mutex<VecDeque<Range<Address>>>,
    /// What is left of the transfer in progress. Whoever copies holds the lock.
    current: Mutex<Range<Address>>,
    finished: AtomicU64,
    error: OnceLock<Error>,
    has_helper: AtomicBool,
}

impl Stripe {
    /// Copies until the socket would wait. Returns whether any transfer is left.
    fn advance(&self) -> bool {
        let mut current = self.current.lock();
        while self.error.get().is_none() {
            if current.is_empty() {
                let Some(next) = self.queued.lock().pop_front() else { return false };
                *current = next;
            }
            match self.copy(current.clone()) {
                Ok(count) => current.start += count as u64,
                Err(error) => _ = self.error.set(error),
            }
            if !current.is_empty() {
                return self.error.get().is_none();
            }
            self.finished.fetch_add(1, Ordering::Release);
        }
        false
    }

    fn copy(&self, range: Range<Address>) -> Result<usize> {
        let socket = &**self.socket;
        let length = range.end - range.start;
        // SAFETY: the range is of a posted buffer, and the connection has not been dropped.
        without_waiting(unsafe {
            if self.is_sender {
                let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
                send(socket, raw::bytes(range.start, length), flags)
            } else {
                let room = raw::bytes_mut(range.start, length);
                recv(socket, room, RecvFlags::DONTWAIT).map(|(count, _)| count)
            }
        })
    }
}

/// The threads that copy for all of a proxy's connections.
#[derive(Default)]
struct Helpers {
    waiting: Mutex<VecDeque<Arc<Stripe>>>,
    has_work: Condvar,
}

impl Helpers {
    /// Returns `None` if no thread can be started. A forked child starts its own.
    fn get() -> Option<&'static Self> {
        static STARTED: Mutex<Option<(u32, Option<&'static Helpers>)>> = Mutex::new(None);
        let mut started = STARTED.lock();
        let process = ringwright_os::process::process_id();
        started.take_if(|(owner, _)| *owner != process);
        started.get_or_insert_with(|| (process, Self::start())).1
    }

    fn start() -> Option<&'static Self> {
        let helpers: &'static Self = Box::leak(Box::default());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let start = |_: &usize| {
            let thread = std::thread::Builder::new().name("ringwright-tcp".into());
            thread.spawn(|| helpers.help()).is_ok()
        };
        ((0..(cores / 2).clamp(1, MAX_HELPERS)).filter(start).count() > 0).then_some(helpers)
    }

    fn add(&self, stripe: Arc<Stripe>) {
        self.waiting.lock().push_back(stripe);
        self.has_work.notify_one();
    }

    fn help(&self) {
        loop {
            let mut waiting = self.waiting.lock();
            self.has_work.wait_while(&mut waiting, |waiting| waiting.is_empty());
            let Some(stripe) = waiting.pop_front() else { continue };
            drop(waiting);
            if !stripe.advance() {
                stripe.has_helper.store(false, Ordering::Release);
                continue;
            }
            let wanted = if stripe.is_sender { PollFlags::OUT } else { PollFlags::IN };
            let _ =
                poll(&mut [PollFd::new(&**stripe.socket, wanted)], TURN.try_into().ok().as_ref());
            self.waiting.lock().push_back(stripe);
        }
    }
}

pub struct Striped {
    stripes: Vec<Arc<Stripe>>,
    /// The sizes of the transfers that `poll` has yet to return.
    sizes: VecDeque<u64>,
    returned: u64,
}

impl Striped {
    pub fn new(sockets: Vec<Socket>, is_sender: bool) -> Self {
        let stripe = |socket| {
            Arc::new(Stripe {
                socket,
                is_sender,
                queued: Mutex::default(),
                current: Mutex::default(),
                finished: AtomicU64::new(0),
                error: OnceLock::new(),
                has_helper: AtomicBool::new(false),
            })
        };
        let stripes = sockets.into_iter().map(stripe).collect();
        Self { stripes, sizes: VecDeque::new(), returned: 0 }
    }

    /// The socket of the transfer with this number, and whether that has finished.
    fn transfer(&self, number: u64) -> (&Arc<Stripe>, bool) {
        let count = self.stripes.len() as u64;
        let stripe = &self.stripes[(number % count) as usize];
        (stripe, stripe.finished.load(Ordering::Acquire) > number / count)
    }

    fn advance(&self) {
        let is_much = self.sizes.iter().sum::<u64>() >= HELPED_BYTES;
        for number in (self.returned..).take(self.sizes.len()) {
            let (stripe, is_finished) = self.transfer(number);
            if is_finished || stripe.has_helper.load(Ordering::Acquire) {
                continue;
            }
            match is_much.then(Helpers::get).flatten() {
                Some(helpers) => {
                    stripe.has_helper.store(true, Ordering::Release);
                    helpers.add(stripe.clone());
                }
                None => _ = stripe.advance(),
            }
        }
    }
}

impl Connection for Striped {
    unsafe fn register(&mut self, _: &MemoryDesc) -> Result<u64> {
        Ok(0)
    }

    fn deregister(&mut self, _: u64) {}

    unsafe fn post(&mut self, buffer: Buffer) -> Result<bool> {
        let (stripe, _) = self.transfer(self.returned + self.sizes.len() as u64);
        stripe.queued.lock().push_back(buffer.address..buffer.address + buffer.bytes);
        self.sizes.push_back(buffer.bytes);
        Ok(true)
    }

    fn poll(&mut self) -> Result<Option<u64>> {
        if self.sizes.is_empty() {
            return Ok(None);
        }
        if !self.transfer(self.returned).1 {
            self.advance();
        }
        // The error is read first, since the transfer may finish just before one.
        let error = self.transfer(self.returned).0.error.get();
        if !self.transfer(self.returned).1 {
            return error.cloned().map_or(Ok(None), Err);
        }
        self.returned += 1;
        Ok(self.sizes.pop_front())
    }

    fn reports_its_end(&self) -> bool {
        true
    }
}

impl Drop for Striped {
    fn drop(&mut self) {
        for stripe in &self.stripes {
            // Once this has had the lock, no helper touches a buffer again.
            let mut current = stripe.current.lock();
            *current = 0..0;
            stripe.queued.lock().clear();
        }
    }
}

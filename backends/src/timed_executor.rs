//! A channel executor that runs on the host, with a real clock for its deadline.

use ringwright_engine::protocol::proxy::Command;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ringwright_engine::protocol::executor::{ChannelExecutor, ExecutorEvent, SyncMemory, Wait};
use ringwright_engine::protocol::{DevComm, WorkBatch};
use ringwright_types::{Address, Rank};

use crate::raw;

/// Polls of one wait after which the executor looks for failures and the deadline.
const POLLS_PER_CHECK: u32 = 16;

/// The words of a communicator's comm buffers, pools and status blocks. Only an executor is given
/// this, and it names no other words.
struct CommWords<'a> {
    comm: &'a DevComm,
    has_pushed: bool,
}

impl<'a> CommWords<'a> {
    fn of(comm: &'a DevComm) -> Self {
        Self { comm, has_pushed: false }
    }
}

/// The commands of one poll go out together.
impl Drop for CommWords<'_> {
    fn drop(&mut self) {
        if let Some(transport) = self.comm.transport.as_ref().filter(|_| self.has_pushed) {
            transport.progress();
        }
    }
}

impl SyncMemory for CommWords<'_> {
    fn load(&mut self, address: Address) -> u64 {
        // SAFETY: the `DevComm` keeps its words alive.
        unsafe { raw::word(address) }.load(Ordering::SeqCst)
    }

    fn store(&mut self, address: Address, value: u64) {
        // SAFETY: as for `load`.
        unsafe { raw::word(address) }.store(value, Ordering::Release);
    }

    fn update(&mut self, address: Address, change: impl Fn(u64) -> u64) -> u64 {
        // SAFETY: as for `load`.
        let word: &AtomicU64 = unsafe { raw::word(address) };
        let (Ok(old) | Err(old)) =
            word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| Some(change(old)));
        old
    }

    fn send(&mut self, _: Rank, address: Address, words: &[u64]) {
        // SAFETY: as for `load`.
        unsafe { raw::write_words(address, words) }
    }

    fn push(&mut self, command: Command) {
        if let Some(transport) = &self.comm.transport {
            transport.push(command);
            self.has_pushed = true;
        }
    }

    fn fence(&mut self) {
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

struct Blocked {
    wait: Wait,
    polls: u32,
    /// The clock is first read at the first check, since most waits end before that.
    since: Option<Instant>,
}

pub struct TimedExecutor {
    executor: ChannelExecutor,
    blocked: Option<Blocked>,
}

impl Deref for TimedExecutor {
    type Target = ChannelExecutor;

    fn deref(&self) -> &ChannelExecutor {
        &self.executor
    }
}

impl TimedExecutor {
    pub fn for_batch(batch: &WorkBatch, max_executors: u32) -> impl Iterator<Item = Self> + use<> {
        let executors = ChannelExecutor::for_batch(batch, max_executors);
        executors.into_iter().map(|executor| Self { executor, blocked: None })
    }

    /// `comm` is the executor's own.
    pub fn poll(&mut self, comm: &DevComm) -> ExecutorEvent {
        if let Some(Blocked { wait, .. }) = self.blocked
            && comm.is_remote(wait.peer)
            && let Some(transport) = &comm.transport
        {
            transport.progress();
        }
        loop {
            let event = self.executor.poll(&mut CommWords::of(comm));
            match event {
                // The executor has failed, and now has a new state to poll.
                ExecutorEvent::Blocked(wait) if self.fails_in(wait, comm) => continue,
                ExecutorEvent::ReduceCopy => self.blocked = None,
                _ => {}
            }
            return event;
        }
    }

    pub fn abort(&mut self, comm: &DevComm) {
        self.executor.abort(&mut CommWords::of(comm));
    }

    fn fails_in(&mut self, wait: Wait, comm: &DevComm) -> bool {
        self.blocked.take_if(|blocked| blocked.wait != wait);
        let blocked = self.blocked.get_or_insert(Blocked { wait, polls: 0, since: None });
        blocked.polls = blocked.polls.wrapping_add(1);
        if !blocked.polls.is_multiple_of(POLLS_PER_CHECK) {
            return false;
        }
        let waited = blocked.since.get_or_insert_with(Instant::now).elapsed();
        self.executor.handle_long_wait(&mut CommWords::of(comm), wait, waited)
    }
}

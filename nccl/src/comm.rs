//! What a handle stands for, from the start of its set-up to the end of its last kernel.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use ringwright_engine::operation::DataType;
use ringwright_runtime::internal::Backoff;
use ringwright_runtime::{Communicator, Joining};

use crate::place::{Place, Track};
use crate::status::{Code, Outcome, Refusal, bad_argument, bad_usage};

/// A number that is never reused, so that a stale one is an error. 0 is null.
pub type Handle = usize;

static LIVE: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());
/// Those without a handle whose memory a kernel or a graph may still use.
static LINGERING: Mutex<Vec<Arc<Comm>>> = Mutex::new(Vec::new());

pub struct Ready {
    pub communicator: Communicator,
    pub track: Track,
}

impl Ready {
    /// Waits for the calls so far.
    pub fn drain(&self) {
        wait_until(|| self.track.is_idle() != Ok(false));
    }
}

/// A pre-multiplied sum's factor.
#[derive(Clone, Copy)]
pub enum Factor {
    Bits(u64),
    At(u64),
}

pub struct Comm {
    pub place: &'static Place,
    pub is_blocking: bool,
    joining: Joining,
    /// `None` for a rank that a split has left out.
    outcome: OnceLock<Outcome<Option<Ready>>>,
    settling: Mutex<()>,
    /// Splits and shrinks that have not ended, during which this one is in progress too.
    children: Mutex<Vec<Arc<Comm>>>,
    pub is_finalizing: AtomicBool,
    pub factors: Mutex<Vec<Option<(DataType, Factor)>>>,
}

impl Comm {
    pub fn new(place: &'static Place, joining: Joining, is_blocking: bool) -> Arc<Self> {
        collect();
        let (outcome, settling, children, is_finalizing, factors) = Default::default();
        Arc::new(Self {
            place,
            is_blocking,
            joining,
            outcome,
            settling,
            children,
            is_finalizing,
            factors,
        })
    }

    pub fn register(self: &Arc<Self>) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        // Aligned, as a pointer would be.
        let handle = NEXT.fetch_add(1, Ordering::Relaxed) << 4;
        LIVE.write().insert(handle, self.clone());
        handle
    }

    pub fn of(handle: Handle) -> Outcome<Arc<Self>> {
        LIVE.read()
            .get(&handle)
            .cloned()
            .ok_or_else(|| bad_argument("the communicator is null, or has been destroyed"))
    }

    pub fn all() -> Vec<Arc<Self>> {
        LIVE.read().values().cloned().collect()
    }

    /// Takes the handle away. The memory goes once nothing can use it.
    pub fn unregister(handle: Handle) {
        let removed = LIVE.write().remove(&handle);
        LINGERING.lock().extend(removed);
        collect();
    }

    pub fn adopt(&self, child: &Arc<Self>) {
        self.children.lock().push(child.clone());
    }

    /// Advances the set-up, and says whether it has ended.
    pub fn settle(&self) -> bool {
        if let Some(_alone) = self.settling.try_lock().filter(|_| self.outcome.get().is_none()) {
            let ready = |communicator: Communicator| {
                let health = communicator.engine().1;
                let (rank, ranks, name) =
                    (communicator.rank(), communicator.ranks(), &health.identity.name);
                tracing::info!(
                    "rank {rank} of {ranks} in {name:?} is ready on {}: {}",
                    self.place.device.name(),
                    health.transport()
                );
                crate::watchdog::start();
                self.place.track().map(|track| Ready { communicator, track })
            };
            let outcome = match self.joining.poll() {
                Ok(false) => return false,
                polled => polled.and_then(|_| self.joining.take().map(ready).transpose()),
            };
            self.outcome.get_or_init(|| outcome.map_err(Refusal::from));
        }
        self.outcome.get().is_some()
    }

    /// The end of a set-up that has ended.
    pub fn joined(&self) -> Outcome<Option<&Ready>> {
        let pending = || bad_usage("the communicator's set-up is still in progress");
        self.outcome.get().ok_or_else(pending)?.as_ref().map(Option::as_ref).map_err(Refusal::clone)
    }

    pub fn ready(&self) -> Outcome<&Ready> {
        self.joined()?.ok_or_else(|| bad_usage("the split has left this rank out"))
    }

    pub fn state(&self) -> Outcome {
        if self.outcome.get().is_none() {
            return Ok(Code::InProgress);
        }
        let (Ready { communicator, track }, mut children) = (self.ready()?, self.children.lock());
        children.retain(|child| !matches!(child.outcome.get(), Some(Ok(_))));
        // A shrink is in progress on a communicator that has failed.
        if children.iter().any(|child| child.outcome.get().is_none()) {
            return Ok(Code::InProgress);
        }
        children.pop().iter().try_for_each(|child| child.joined().map(drop))?;
        let is_draining = self.is_finalizing.load(Ordering::Relaxed) && !track.is_idle()?;
        communicator.status()?;
        Ok(if is_draining { Code::InProgress } else { Code::Success })
    }

    pub fn abort(&self) {
        self.joining.abort();
        self.children.lock().iter().for_each(|child| child.joining.abort());
        wait_until(|| self.settle());
        self.ready().iter().for_each(|ready| ready.communicator.abort());
    }
}

/// Deadlines are the engine's or the framework's; the watchdog warns.
pub fn wait_until(mut is_over: impl FnMut() -> bool) {
    let mut backoff = Backoff::default();
    while !is_over() {
        backoff.pause();
    }
}

fn collect() {
    let is_over = |comm: &mut Arc<Comm>| comm.ready().map_or(true, |ready| ready.track.is_over());
    let over: Vec<_> = LINGERING.lock().extract_if(.., is_over).collect();
    drop(over);
}

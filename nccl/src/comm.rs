//! What a handle stands for, from the start of its set-up to the end of its last kernel.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use ringwright_os::Backoff;
use ringwright_runtime::raw::{Communicator, DataType, Rendezvous, Scalar};
use ringwright_runtime::{CommunicatorId, Error, PendingCommunicator};

use crate::config::Settings;
use crate::device_context::DeviceContext;
use crate::status::{Code, Handle, NcclError, NcclResult, bad_argument, bad_usage};
use crate::suspension::Suspension;
use crate::variables;

static LIVE: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());
/// Those without a handle whose memory a kernel or a graph may still use.
static DESTROYED: Mutex<Vec<Arc<Comm>>> = Mutex::new(Vec::new());

/// Waits for the calls so far.
pub fn drain(communicator: &Communicator) {
    wait_until(|| communicator.is_idle() != Ok(false));
}

pub struct Comm {
    pub device_context: &'static DeviceContext,
    pub settings: Settings,
    pending: PendingCommunicator,
    /// `None` for a rank that a split has left out.
    outcome: OnceLock<NcclResult<Option<Communicator>>>,
    /// The same without the communicator, for a parent to keep.
    result: Arc<OnceLock<NcclResult<()>>>,
    polling: Mutex<()>,
    /// Splits, shrinks and grows that may not have ended. An abort ends them too.
    children: Mutex<Vec<Child>>,
    pub is_finalizing: AtomicBool,
    /// It takes no more calls, and yet reports success: once it is finalized, and after the shrink
    /// of a failed parent. PyTorch relies on both.
    pub is_closed: AtomicBool,
    /// An id that this rank has made for a grow, until it grows.
    pub grown_id: Mutex<Option<CommunicatorId>>,
    pub suspension: Mutex<Suspension>,
    pub factors: Mutex<Vec<Option<(DataType, Scalar)>>>,
}

struct Child {
    /// The parent must not keep its memory.
    comm: Weak<Comm>,
    /// The state of a non-blocking parent shows the child's progress and failure.
    result: Option<Arc<OnceLock<NcclResult<()>>>>,
}

impl Comm {
    pub fn new(
        device_context: &'static DeviceContext,
        pending: PendingCommunicator,
        settings: Settings,
    ) -> Arc<Self> {
        collect();
        Arc::new(Self {
            device_context,
            settings,
            pending,
            outcome: OnceLock::new(),
            result: Arc::default(),
            polling: Mutex::default(),
            children: Mutex::default(),
            is_finalizing: false.into(),
            is_closed: false.into(),
            grown_id: Mutex::default(),
            suspension: Mutex::default(),
            factors: Mutex::default(),
        })
    }

    pub fn register(self: &Arc<Self>) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        // Aligned, as a pointer would be.
        let handle = NEXT.fetch_add(1, Ordering::Relaxed) << 4;
        LIVE.write().insert(handle, self.clone());
        handle
    }

    pub fn of(handle: Handle) -> NcclResult<Arc<Self>> {
        match LIVE.read().get(&handle) {
            None => Err(bad_argument("the communicator is null, or has been destroyed")),
            Some(comm) if comm.device_context.device.is_inherited() => {
                Err(bad_usage("a forked child cannot use its parent's communicators"))
            }
            Some(comm) => Ok(comm.clone()),
        }
    }

    /// Whether this process is a forked child of the one that made the communicator.
    pub fn is_inherited(handle: Handle) -> bool {
        LIVE.read().get(&handle).is_some_and(|comm| comm.device_context.device.is_inherited())
    }

    /// Whether any set-up or call is in progress.
    pub fn any_is_busy() -> bool {
        let all: Vec<_> = LIVE.read().values().cloned().collect();
        all.iter().any(|comm| comm.ready().map_or(true, |ready| ready.is_idle() == Ok(false)))
    }

    /// Takes the handle away. The memory goes once nothing can use it.
    pub fn unregister(handle: Handle) {
        let removed = LIVE.write().remove(&handle);
        DESTROYED.lock().extend(removed);
        collect();
    }

    pub fn add_child(&self, child: &Arc<Self>) {
        let result = (!self.settings.is_blocking).then(|| child.result.clone());
        let mut children = self.children.lock();
        children.retain(|earlier| earlier.result.is_some() || earlier.comm.strong_count() > 0);
        children.push(Child { comm: Arc::downgrade(child), result });
    }

    /// Advances the set-up, and says whether it has ended.
    pub fn poll_set_up(&self) -> bool {
        if let Some(_alone) = self.polling.try_lock()
            && self.outcome.get().is_none()
        {
            let outcome = match self.pending.poll() {
                Ok(false) => return false,
                Ok(true) => self.pending.take().map(|made| self.make_ready(made)).transpose(),
                Err(error) => Err(error.into()),
            };
            let outcome = self.outcome.get_or_init(|| outcome);
            self.result.get_or_init(|| outcome.as_ref().map(drop).map_err(NcclError::clone));
        }
        self.outcome.get().is_some()
    }

    fn make_ready(
        &self,
        communicator: ringwright_runtime::Communicator,
    ) -> NcclResult<Communicator> {
        let communicator = Communicator::new(communicator)?;
        tracing::info!(
            "rank {} of {} in {:?} is ready on {}: {}",
            communicator.rank(),
            communicator.ranks(),
            communicator.name(),
            self.device_context.device.name(),
            communicator.transport()
        );
        // One rank reports for the job.
        if communicator.world_rank() == 0 {
            variables::warn_of_ignored();
        }
        Ok(communicator)
    }

    /// The end of a set-up that has ended.
    pub fn joined(&self) -> NcclResult<Option<&Communicator>> {
        let pending = || bad_usage("the communicator's set-up is still in progress");
        self.outcome
            .get()
            .ok_or_else(pending)?
            .as_ref()
            .map(Option::as_ref)
            .map_err(NcclError::clone)
    }

    pub fn ready(&self) -> NcclResult<&Communicator> {
        self.joined()?.ok_or_else(|| bad_usage("the split has left this rank out"))
    }

    pub fn is_suspended(&self) -> bool {
        self.suspension.lock().is_suspended
    }

    /// Like [`Self::ready`], for a call that moves data.
    pub fn usable(&self) -> NcclResult<&Communicator> {
        let ready = self.ready()?;
        if let Err(error) = ready.status() {
            return Err(if ready.is_revoked() {
                bad_usage("the communicator has been revoked")
            } else if self.is_finalizing.load(Ordering::Relaxed) {
                bad_usage("the communicator has been finalized")
            } else {
                error.into()
            });
        }
        if self.is_suspended() {
            return Err(bad_usage("the communicator is suspended"));
        }
        Ok(ready)
    }

    /// Returns whether a child is in progress. A child's failure is reported once.
    fn state_of_children(&self) -> NcclResult<bool> {
        let mut children = self.children.lock();
        let mut is_in_progress = false;
        let mut failure = None;
        for child in children.iter_mut() {
            match child.result.as_deref().map(OnceLock::get) {
                Some(None) => is_in_progress = true,
                Some(Some(Ok(()))) => child.result = None,
                Some(Some(Err(_))) => failure = Some(child),
                None => {}
            }
        }
        if is_in_progress {
            return Ok(true);
        }
        match failure.and_then(|child| child.result.take()) {
            Some(result) => result.get().cloned().unwrap_or(Ok(())).map(|()| false),
            None => Ok(false),
        }
    }

    pub fn state(&self) -> NcclResult {
        if self.outcome.get().is_none() {
            return Ok(Code::InProgress);
        }
        let ready = self.ready()?;
        // This comes first, since a shrink can be in progress on a communicator that has failed.
        if self.state_of_children()? {
            return Ok(Code::InProgress);
        }
        let is_in_progress = if ready.is_revoked() || self.is_closed.load(Ordering::Relaxed) {
            !ready.is_idle()?
        } else {
            let is_changing = self.suspension.lock().state()?;
            let is_finalizing = self.is_finalizing.load(Ordering::Relaxed);
            let is_draining = is_finalizing && !ready.is_idle()?;
            ready.status()?;
            if is_finalizing && !is_draining && !is_changing {
                self.is_closed.store(true, Ordering::Relaxed);
                self.leave();
            }
            is_changing || is_draining
        };
        Ok(if is_in_progress { Code::InProgress } else { Code::Success })
    }

    /// Tells the other ranks, and any that wait to be added by a grow, that this one is gone.
    pub fn leave(&self) {
        let Ok(communicator) = self.ready() else { return };
        communicator.leave();
        if let Some(Ok(rendezvous)) = self.grown_id.lock().take().map(Rendezvous::open) {
            rendezvous.fail(Error::Left { rank: communicator.rank() });
        }
    }

    /// Ends the splits, shrinks, grows, suspensions and resumptions that are in progress.
    pub fn abort_management_calls(&self) {
        let children = std::mem::take(&mut *self.children.lock());
        for child in children.iter().filter_map(|child| child.comm.upgrade()) {
            child.pending.abort();
        }
        self.suspension.lock().abort();
    }

    pub fn abort(&self) {
        self.pending.abort();
        wait_until(|| self.poll_set_up());
        if let Ok(ready) = self.ready() {
            ready.abort();
        }
        self.abort_management_calls();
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
    let is_over = |comm: &mut Arc<Comm>| {
        !comm.device_context.device.is_inherited()
            && comm
                .ready()
                .map_or(true, |ready| ready.is_idle() != Ok(false) && !ready.is_in_graphs())
    };
    let over: Vec<_> = DESTROYED.lock().extract_if(.., is_over).collect();
    drop(over);
}

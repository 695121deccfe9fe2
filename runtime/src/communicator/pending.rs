//! Communicators that are being set up.

use std::panic::Location;
use std::sync::Arc;

use parking_lot::Mutex;
use ringwright_engine::bootstrap::{RankAndSize, Rendezvous};
use ringwright_engine::comm::{CommInit, InitArgs, InitProgress};
use ringwright_engine::config::CommOptions;
use ringwright_telemetry::snapshot;

use crate::clock::now;
use crate::stream::wait;
use crate::watch::initializing::{self, InitWait};
use crate::{Communicator, Device, Error, Result};

/// What people will know a communicator by.
pub(crate) struct Label {
    /// Without one, it is named after its id.
    pub name: Option<String>,
    pub origin: String,
    pub world_rank: u32,
}

impl Label {
    pub(crate) fn world(rank: u32, caller: &Location) -> Self {
        Self {
            name: Some("world".into()),
            origin: format!("{}:{}", caller.file(), caller.line()),
            world_rank: rank,
        }
    }
}

enum State {
    Pending(Box<CommInit>),
    /// `None` for a rank that a split leaves out, or once the communicator has been taken.
    Ready(Option<Communicator>),
    Failed(Error),
}

impl InitWait for Mutex<State> {
    fn waiting_rank(&self) -> Option<(u32, snapshot::HostState)> {
        let State::Pending(setup) = &*self.try_lock()? else { return None };
        let group = setup.init_args().name.clone();
        let missing_rank = setup.missing_rank()?;
        Some((
            setup.init_args().world_rank,
            snapshot::HostState::Initializing { group, missing_rank },
        ))
    }
}

/// A rank's set-up in progress. It advances when any thread polls it.
///
/// Dropping it gives up, and frees all that it holds.
pub struct PendingCommunicator {
    device: Device,
    state: Arc<Mutex<State>>,
}

impl PendingCommunicator {
    pub(crate) fn new(device: &Device, setup: CommInit) -> Self {
        Self {
            device: device.clone(),
            state: Arc::new(Mutex::new(State::Pending(Box::new(setup)))),
        }
    }

    pub(crate) fn create(
        device: &Device,
        (id, rendezvous): (u128, Arc<Rendezvous>),
        RankAndSize { rank, ranks }: RankAndSize,
        label: Label,
        options: CommOptions,
    ) -> Result<Self> {
        let info = InitArgs {
            context: device.context.clone(),
            rendezvous,
            id,
            name: label.name.unwrap_or_else(|| format!("comm-{:06x}", id as u32 >> 8)).into(),
            origin: label.origin.into(),
            rank,
            ranks,
            world_rank: label.world_rank,
            options,
        };
        let pending = Self::new(device, CommInit::create(info, now())?);
        initializing::register(Arc::<Mutex<State>>::downgrade(&pending.state));
        Ok(pending)
    }

    /// Whether [`Self::wait`] would return a communicator at once. An error is final.
    pub fn poll(&self) -> Result<bool> {
        self.device.require_own()?;
        self.device.hal().queue().progress();
        let mut state = self.state.lock();
        if let State::Pending(setup) = &mut *state {
            *state = match setup.poll(now()) {
                Ok(InitProgress::Pending) => return Ok(false),
                Ok(InitProgress::Ready(made)) => {
                    State::Ready(Some(Communicator::wrap(&self.device, *made)))
                }
                Ok(InitProgress::Excluded) => State::Ready(None),
                Err(error) => State::Failed(error),
            };
        }
        if let State::Failed(error) = &*state { Err(error.clone()) } else { Ok(true) }
    }

    /// Gives up, unless the set-up is complete. The other ranks' set-ups then fail too.
    pub fn abort(&self) {
        if self.device.is_inherited() {
            return;
        }
        let mut state = self.state.lock();
        if let State::Pending(setup) = &mut *state {
            *state = State::Failed(setup.abort());
        }
    }

    /// Waits for the other ranks, until the deadline.
    pub fn wait(self) -> Result<Communicator> {
        finish(&[self]).map(|mut made| made.remove(0))
    }

    /// The communicator, once [`Self::poll`] says that it is ready and unless a split left it out.
    pub fn take(&self) -> Option<Communicator> {
        if let State::Ready(communicator) = &mut *self.state.lock() {
            communicator.take()
        } else {
            None
        }
    }

    fn missing_rank(&self) -> Option<u32> {
        if let State::Pending(setup) = &*self.state.lock() { setup.missing_rank() } else { None }
    }
}

impl Drop for PendingCommunicator {
    fn drop(&mut self) {
        if self.device.is_inherited() {
            std::mem::forget(self.state.clone());
        }
        self.abort();
    }
}

/// Polls set-ups until each has ended, and returns their communicators in the same order.
pub(crate) fn finish(all: &[PendingCommunicator]) -> Result<Vec<Communicator>> {
    let poll = || all.iter().try_fold(true, |ready, each| Ok(each.poll()? && ready));
    let awaited = || match all.iter().find_map(PendingCommunicator::missing_rank) {
        Some(rank) => format!("rank {rank} to join"),
        None => "a communicator".into(),
    };
    wait(|| poll().map(|ready| ready.then_some(())), awaited)?;
    Ok(all.iter().filter_map(PendingCommunicator::take).collect())
}

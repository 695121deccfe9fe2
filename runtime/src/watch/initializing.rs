//! The set-ups in progress, so that a snapshot can show who waits for whom to join.

use std::sync::Weak;

use parking_lot::Mutex;
use ringwright_telemetry::snapshot::HostState;

pub(crate) trait InitWait: Send + Sync {
    /// The world rank, and whom it waits for. It is `None` if the set-up is not waiting.
    fn waiting_rank(&self) -> Option<(u32, HostState)>;
}

static SET_UPS: Mutex<Vec<Weak<dyn InitWait>>> = Mutex::new(Vec::new());

pub(crate) fn register(set_up: Weak<dyn InitWait>) {
    let mut all = SET_UPS.lock();
    all.retain(|each| each.strong_count() > 0);
    all.push(set_up);
}

pub(crate) fn waiting_ranks() -> Vec<(u32, HostState)> {
    let all: Vec<_> = SET_UPS.lock().iter().filter_map(Weak::upgrade).collect();
    all.iter().filter_map(|set_up| set_up.waiting_rank()).collect()
}

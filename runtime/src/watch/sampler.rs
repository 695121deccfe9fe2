//! Taking a snapshot of every device that this process has open.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringwright_engine::comm::{Context, observe};
use ringwright_telemetry::publisher;
use ringwright_telemetry::snapshot::{RankState, Snapshot};

use super::initializing;
use crate::clock;

static CONTEXTS: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
static ANNOTATOR: Mutex<Option<Weak<dyn SnapshotAnnotator>>> = Mutex::new(None);

/// Adds to snapshots what the program knows and the engine does not.
pub trait SnapshotAnnotator: Send + Sync {
    /// Where in the program the launch with this tag was made, in words.
    fn describe_tag(&self, tag: u64) -> String;
    fn annotate(&self, snapshot: &mut Snapshot);
}

pub fn set_annotator(annotator: Weak<dyn SnapshotAnnotator>) {
    *ANNOTATOR.lock() = Some(annotator);
}

pub(crate) fn register(context: &Arc<Context>) {
    let mut all = CONTEXTS.lock();
    all.retain(|each| each.strong_count() > 0);
    all.push(Arc::downgrade(context));
    // An empty snapshot has the publisher repeat the ranks of its last one.
    publisher::start(|is_exiting| if is_exiting { Snapshot::default() } else { snapshot() });
}

/// The live contexts, grouped by their devices in the order in which those were opened.
fn contexts_by_device() -> Vec<Vec<Arc<Context>>> {
    let contexts: Vec<_> = CONTEXTS.lock().iter().filter_map(Weak::upgrade).collect();
    let mut devices = Vec::<Vec<Arc<Context>>>::new();
    for context in contexts {
        let device = context.location.device;
        match devices.iter_mut().find(|known| known[0].location.device == device) {
            Some(known) => known.push(context),
            None => devices.push(vec![context]),
        }
    }
    devices
}

fn program_name() -> String {
    let path = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    format!("{} (process {})", path.file_name().unwrap_or_default().display(), std::process::id())
}

/// This process now. Telling whether it is stalled takes a `StallDetector` and several snapshots.
pub fn snapshot() -> Snapshot {
    let devices = contexts_by_device();
    let annotator = ANNOTATOR.lock().as_ref().and_then(Weak::upgrade);
    let describe_tag = |tag| match &annotator {
        Some(annotator) => annotator.describe_tag(tag),
        None => String::new(),
    };
    let mut snapshot = Snapshot {
        title: program_name(),
        library: "ringwright".into(),
        time_us: clock::now().as_secs_f64() * 1e6,
        ..observe(devices.iter().map(Vec::as_slice), &describe_tag)
    };
    for (rank, state) in initializing::waiting_ranks() {
        match snapshot.ranks.binary_search_by_key(&rank, |each| each.rank) {
            Ok(index) => snapshot.ranks[index].state = state,
            Err(index) => {
                snapshot.ranks.insert(index, RankState { rank, state, ..RankState::default() })
            }
        }
    }
    if let Some(annotator) = annotator {
        annotator.annotate(&mut snapshot);
    }
    snapshot
}

//! Looking at every device that this process has open.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::context::Context;
use ringwright_engine::snapshot::{self, Group, Snapshot, State, Worker};

use crate::joining;

/// Waits that have not changed for this long are worth a diagnosis.
const STUCK_AFTER: Duration = Duration::from_secs(1);

static CONTEXTS: Mutex<Vec<Weak<Context>>> = Mutex::new(Vec::new());
static NARRATOR: Mutex<Option<Weak<dyn Narrator>>> = Mutex::new(None);

/// Knows more of the program than the engine does.
pub trait Narrator: Send + Sync {
    /// A launch's tag, in words.
    fn place(&self, tag: u64) -> String;
    fn annotate(&self, snapshot: &mut Snapshot);
}

pub fn set_narrator(narrator: Weak<dyn Narrator>) {
    *NARRATOR.lock() = Some(narrator);
}

pub(crate) fn register(context: &Arc<Context>) {
    let mut all = CONTEXTS.lock();
    all.retain(|each| each.strong_count() > 0);
    all.push(Arc::downgrade(context));
}

/// Takes snapshots, and notices when the same waits go on from one to the next.
#[derive(Default)]
pub struct Sampler {
    /// The groups that wait, as they have been since some time.
    waiting: Vec<(Group, Instant)>,
    /// Since when some rank has waited to join.
    joining: Option<Instant>,
}

fn program_name() -> String {
    let path = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    format!("{} (process {})", path.file_name().unwrap_or_default().display(), std::process::id())
}

impl Sampler {
    pub fn sample(&mut self) -> Snapshot {
        let mut sites = BTreeMap::<usize, Vec<Arc<Context>>>::new();
        let contexts: Vec<_> = CONTEXTS.lock().iter().filter_map(Weak::upgrade).collect();
        let position = |uuid| contexts.iter().position(|each| each.location.device == uuid);
        for context in &contexts {
            let first = position(context.location.device).unwrap_or(0);
            sites.entry(first).or_default().push(context.clone());
        }
        let narrator = NARRATOR.lock().as_ref().and_then(Weak::upgrade);
        let place = |tag| narrator.as_ref().map(|narrator| narrator.place(tag)).unwrap_or_default();
        let mut snapshot = Snapshot {
            title: program_name(),
            library: "ringwright".into(),
            time_us: joining::now().as_secs_f64() * 1e6,
            ..snapshot::observe(sites.values().map(Vec::as_slice), &place)
        };
        for (rank, state) in joining::waits() {
            match snapshot.ranks.binary_search_by_key(&rank, |worker| worker.rank) {
                Ok(position) => snapshot.ranks[position].state = state,
                Err(position) => snapshot.ranks.insert(position, Worker { rank, device: 0, state }),
            }
        }
        narrator.iter().for_each(|narrator| narrator.annotate(&mut snapshot));
        self.diagnose(&mut snapshot);
        snapshot
    }

    /// For how long the oldest wait has been seen not to move.
    pub fn stuck_for(&self) -> Duration {
        self.waiting
            .iter()
            .map(|each| each.1)
            .chain(self.joining)
            .min()
            .map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn diagnose(&mut self, snapshot: &mut Snapshot) {
        let (now, earlier) = (Instant::now(), std::mem::take(&mut self.waiting));
        for group in snapshot.groups.iter().filter(|group| group.first_waiter().is_some()) {
            let same = earlier.iter().find(|(known, _)| known.stands_as(group));
            self.waiting.push((group.clone(), same.map_or(now, |same| same.1)));
        }
        let joiner =
            snapshot.ranks.iter().find(|worker| matches!(worker.state, State::Joining { .. }));
        self.joining = joiner.map(|_| self.joining.unwrap_or(now));
        let waiters = self.waiting.iter().map(|(group, since)| (*since, group.first_waiter()));
        let longest = waiters
            .chain(self.joining.map(|since| (since, joiner.map(|worker| worker.rank))))
            .min();
        if let Some((since, rank)) = longest.filter(|(since, _)| now - *since >= STUCK_AFTER) {
            snapshot.diagnosis = snapshot.explain_waits(rank).map(|mut diagnosis| {
                diagnosis.headline = format!("stuck for at least {} s", (now - since).as_secs());
                diagnosis
            });
        }
    }
}

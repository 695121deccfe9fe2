//! Telling a stalled job from a busy one, by comparing its snapshots over time.

use std::time::{Duration, Instant};

use ringwright_types::Rank;

use crate::snapshot::{Group, HostState, Snapshot};

/// Waits that have not changed for this long are worth a diagnosis.
const STALLED_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct StallDetector {
    /// The groups that wait, each with the time since which it has made no progress.
    waiting: Vec<(Group, Instant)>,
    /// A rank that waits for others to create a communicator, and since when one has.
    initializing: Option<(Rank, Instant)>,
}

impl StallDetector {
    /// Takes in the next snapshot, and gives it a diagnosis if the same waits have gone on.
    pub fn diagnose(&mut self, snapshot: &mut Snapshot) {
        let now = Instant::now();
        self.update(snapshot, now);
        let Some((since, rank)) = self.oldest_wait() else { return };
        if now - since < STALLED_AFTER {
            return;
        }
        snapshot.diagnosis = snapshot.explain_waits(rank);
        if let Some(diagnosis) = &mut snapshot.diagnosis {
            diagnosis.headline = format!("stuck for at least {} s", (now - since).as_secs());
        }
    }

    /// For how long the oldest wait has been seen not to move.
    pub fn stalled_for(&self) -> Duration {
        self.oldest_wait().map_or(Duration::ZERO, |(since, _)| since.elapsed())
    }

    fn update(&mut self, snapshot: &Snapshot, now: Instant) {
        let earlier = std::mem::take(&mut self.waiting);
        for group in snapshot.groups.iter().filter(|group| group.first_waiter().is_some()) {
            let unchanged = earlier.iter().find(|(known, _)| known.stands_as(group));
            let since = unchanged.map_or(now, |(_, since)| *since);
            self.waiting.push((group.clone(), since));
        }
        let since = self.initializing.map_or(now, |(_, since)| since);
        let mut ranks = snapshot.ranks.iter();
        let waiter = ranks.find(|each| matches!(each.state, HostState::Initializing { .. }));
        self.initializing = waiter.map(|waiter| (waiter.rank, since));
    }

    /// Since when it has lasted, and the rank that waits.
    fn oldest_wait(&self) -> Option<(Instant, Option<Rank>)> {
        let in_calls = self.waiting.iter().map(|(group, since)| (*since, group.first_waiter()));
        let in_init = self.initializing.map(|(rank, since)| (since, Some(rank)));
        in_calls.chain(in_init).min()
    }
}

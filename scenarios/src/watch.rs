//! Snapshots of a workload that is being played.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ringwright_runtime::watch::SnapshotAnnotator;
use ringwright_telemetry::snapshot::{HostState, RankState, Snapshot};
use ringwright_types::Rank;

use crate::player::{Pause, Player};
use crate::scenario::Workload;

/// `states` has those of consecutive ranks. A rank that is in no communicator has not been seen yet.
pub fn set_states(snapshot: &mut Snapshot, first: Rank, states: impl Iterator<Item = HostState>) {
    let mut seen = std::mem::take(&mut snapshot.ranks).into_iter().peekable();
    let worker = |(rank, state)| RankState {
        rank,
        state,
        ..seen.next_if(|worker| worker.rank == rank).unwrap_or_default()
    };
    snapshot.ranks = (first..).zip(states).map(worker).collect();
}

/// What the threads of a real run have told of themselves.
pub struct Bulletin {
    title: String,
    workload: Workload,
    first_rank: Rank,
    states: Vec<Mutex<HostState>>,
    iteration: AtomicU64,
}

impl Bulletin {
    pub fn new(title: &str, workload: &Workload, ranks: Range<Rank>) -> Self {
        let (first_rank, states) = (ranks.start, ranks.map(|_| Mutex::default()).collect());
        Self {
            title: title.into(),
            workload: workload.clone(),
            first_rank,
            states,
            iteration: 0.into(),
        }
    }

    /// Only a meeting, its end and the rank's own change its state.
    pub fn post(&self, rank: Rank, player: &Player, pauses: [Pause; 2]) {
        if pauses.iter().any(|pause| matches!(pause, Pause::Meeting | Pause::Finished)) {
            self.states[(rank - self.first_rank) as usize]
                .lock()
                .into_iter()
                .for_each(|mut state| *state = player.state());
        }
        if rank == self.first_rank {
            self.iteration.store(player.iteration().unwrap_or(0), Ordering::Relaxed);
        }
    }
}

impl SnapshotAnnotator for Bulletin {
    fn describe_tag(&self, tag: u64) -> String {
        self.workload.position_of(tag).to_string()
    }

    fn annotate(&self, snapshot: &mut Snapshot) {
        snapshot.title.clone_from(&self.title);
        snapshot.iteration = Some(self.iteration.load(Ordering::Relaxed)).filter(|&pass| pass > 0);
        set_states(
            snapshot,
            self.first_rank,
            self.states
                .iter()
                .map(|state| state.lock().map(|state| state.clone()).unwrap_or_default()),
        );
    }
}

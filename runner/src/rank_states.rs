//! Snapshots of a workload that is running.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use ringwright_runtime::watch::SnapshotAnnotator;
use ringwright_telemetry::snapshot::{HostState, RankState, Snapshot};
use ringwright_types::Rank;
use ringwright_workloads::Workload;

use crate::rank::{RankRunner, Yield};

/// `states` has those of consecutive ranks. A rank that is in no communicator has not been seen yet.
pub fn set_states(snapshot: &mut Snapshot, first: Rank, states: impl Iterator<Item = HostState>) {
    let mut seen = std::mem::take(&mut snapshot.ranks).into_iter().peekable();
    let entry = |(rank, state)| RankState {
        rank,
        state,
        ..seen.next_if(|entry| entry.rank == rank).unwrap_or_default()
    };
    snapshot.ranks = (first..).zip(states).map(entry).collect();
}

/// What each rank's thread is doing in a real run.
pub struct RankStates {
    title: String,
    workload: Workload,
    first_rank: Rank,
    states: Vec<Mutex<HostState>>,
    iteration: AtomicU64,
}

impl RankStates {
    pub fn new(title: &str, workload: &Workload, ranks: Range<Rank>) -> Self {
        let first_rank = ranks.start;
        let states = ranks.map(|_| Mutex::default()).collect();
        Self {
            title: title.into(),
            workload: workload.clone(),
            first_rank,
            states,
            iteration: 0.into(),
        }
    }

    /// A rank's state changes only when a wait for its peers starts or ends, and when it finishes.
    pub fn update(&self, rank: Rank, runner: &RankRunner, pauses: [Yield; 2]) {
        if pauses.iter().any(|pause| matches!(pause, Yield::WaitingForPeers | Yield::Finished))
            && let Ok(mut state) = self.states[(rank - self.first_rank) as usize].lock()
        {
            *state = runner.state();
        }
        if rank == self.first_rank {
            self.iteration.store(runner.iteration().unwrap_or(0), Ordering::Relaxed);
        }
    }
}

impl SnapshotAnnotator for RankStates {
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

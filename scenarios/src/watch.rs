//! Snapshots of a workload that is being played.

use ringwright_engine::snapshot::{self, Site, Snapshot, State, Worker};

use crate::scenario::Workload;

/// `states` has each rank's, in order.
pub fn snapshot<'a>(
    workload: &Workload,
    sites: impl Iterator<Item = Site<'a>>,
    states: impl Iterator<Item = State>,
) -> Snapshot {
    let mut snapshot = snapshot::observe(sites, &|tag| workload.position_of(tag).to_string());
    // A rank that is in no communicator has not been seen.
    let mut seen = std::mem::take(&mut snapshot.ranks).into_iter().peekable();
    let worker = |(rank, state)| Worker {
        rank,
        state,
        ..seen.next_if(|worker| worker.rank == rank).unwrap_or_default()
    };
    snapshot.ranks = (0..).zip(states).map(worker).collect();
    snapshot
}

//! A communicator's monitor: the one process that is connected to all the others. It passes ranks'
//! status and deaths on, and says when all ranks have gone. It has no socket; each call returns the
//! frames to send.
//!
//! The monitor is rank 0's process. If that dies, the next rank's takes over.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ringwright_types::Rank;

use crate::endpoint::ProcessId;
use crate::frame::{Frame, Key, Outgoing, StatusUpdate, to_each};

struct Members {
    /// Each rank's.
    processes: Arc<[ProcessId]>,
    /// The ranks that have neither gone nor died.
    present: BTreeSet<Rank>,
}

impl Members {
    fn present_processes(&self) -> impl Iterator<Item = ProcessId> {
        self.present.iter().map(|&rank| self.processes[rank as usize])
    }

    fn remove_ranks_of(&mut self, process: ProcessId) {
        self.present.retain(|&rank| self.processes[rank as usize] != process);
    }
}

#[derive(Default)]
pub struct Monitor(HashMap<Key, Members>);

impl Monitor {
    /// Starts to watch over a communicator, and sends `first_frame` to each of its processes.
    pub fn watch(
        &mut self,
        key: Key,
        processes: &Arc<[ProcessId]>,
        first_frame: &Frame,
        is_dead: impl Fn(ProcessId) -> bool,
    ) -> Outgoing {
        if self.0.contains_key(&key) {
            return Outgoing::new();
        }
        let present = (0..processes.len() as Rank).collect();
        self.0.insert(key, Members { processes: processes.clone(), present });
        let mut outgoing = to_each(processes.iter().copied(), first_frame);
        for &process in processes.iter().filter(|&&process| is_dead(process)) {
            outgoing.extend(self.on_death(process));
        }
        outgoing
    }

    /// Stops watching, and has any ranks that are left choose another monitor.
    pub fn resign(&mut self, key: Key) -> Outgoing {
        let members = self.0.remove(&key);
        to_each(members.iter().flat_map(Members::present_processes), &Frame::Unknown { key })
    }

    pub fn relay(&self, key: Key, update: StatusUpdate, told: &[ProcessId]) -> Outgoing {
        let told = BTreeSet::from_iter(told);
        let present = self.0.get(&key).into_iter().flat_map(Members::present_processes);
        to_each(present.filter(|process| !told.contains(process)), &Frame::Status { key, update })
    }

    pub fn on_gone(&mut self, key: Key, rank: Rank) -> Outgoing {
        if let Some(members) = self.0.get_mut(&key) {
            members.present.remove(&rank);
        }
        self.release_if_empty(key)
    }

    /// For a rank of any attempt of a set-up.
    pub fn on_aborted(&mut self, id: u128, rank: Rank) -> Outgoing {
        let keys: Vec<_> = self.0.keys().filter(|key| key.0 == id).copied().collect();
        keys.into_iter().flat_map(|key| self.on_gone(key, rank)).collect()
    }

    /// For a process that has no rank of the communicator any more.
    pub fn on_unknown(&mut self, key: Key, process: ProcessId) -> Outgoing {
        if let Some(members) = self.0.get_mut(&key) {
            members.remove_ranks_of(process);
        }
        self.release_if_empty(key)
    }

    pub fn on_death(&mut self, process: ProcessId) -> Outgoing {
        let mut keys = Vec::new();
        let mut survivors = Vec::new();
        for (&key, members) in &mut self.0 {
            // The last status of a rank that has gone may have been lost with its process.
            if members.processes.contains(&process) {
                members.remove_ranks_of(process);
                survivors.extend(members.present_processes());
                keys.push(key);
            }
        }
        let mut outgoing = to_each(survivors, &Frame::Dead { process });
        outgoing.extend(keys.into_iter().flat_map(|key| self.release_if_empty(key)));
        outgoing
    }

    fn release_if_empty(&mut self, key: Key) -> Outgoing {
        if self.0.get(&key).is_none_or(|members| !members.present.is_empty()) {
            return Outgoing::new();
        }
        let processes = self.0.remove(&key).map(|members| members.processes).unwrap_or_default();
        to_each(processes.iter().copied(), &Frame::Released { key })
    }
}

//! One snapshot of a job from those of its processes.

use ringwright_types::Rank;

use crate::snapshot::{Diagnosis, Group, Holder, HostState, RankState, Snapshot};

impl Snapshot {
    /// If a process has found itself stuck, its waits are followed through all of them.
    pub fn merged(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        let mut all = all.into_iter();
        let mut whole = all.next()?;
        let mut stuck = None;
        for other in all {
            stuck = stuck.or(whole.stuck_rank()).or(other.stuck_rank());
            whole.merge(other);
        }
        if let Some(rank) = stuck
            && let Some(anew) = whole.explain_waits(Some(rank))
        {
            let headline = whole.diagnosis.take().unwrap_or_default().headline;
            whole.diagnosis = Some(Diagnosis { headline, ..anew });
        }
        Some(whole)
    }

    fn stuck_rank(&self) -> Option<Rank> {
        let waiter = self.groups.iter().find_map(Group::first_waiter);
        self.diagnosis.as_ref().and(waiter.or(self.ranks.first().map(|rank_state| rank_state.rank)))
    }

    fn merge(&mut self, other: Self) {
        let first_call = self.calls.len();
        let mut numbers = Vec::new();
        for mut device in other.devices {
            let entries = other.ledgers.get(device.ledger).cloned().unwrap_or_default();
            let on_device = |entries: &[crate::snapshot::MemoryEntry]| -> u64 {
                entries.iter().filter(|each| !each.on_host).map(|each| each.bytes).sum()
            };
            let same =
                self.devices.iter().position(|known| known.id.is_some() && known.id == device.id);
            numbers.push(same.unwrap_or(self.devices.len()) as u32);
            if let Some(known) = same.map(|at| &mut self.devices[at]) {
                // Each process has taken the other's memory for a stranger's.
                known.context_bytes = known.context_bytes.saturating_sub(on_device(&entries));
                let mut both = self.ledgers.get(known.ledger).cloned().unwrap_or_default();
                let taken = both
                    .iter()
                    .filter(|each| each.holder == Holder::Communicator)
                    .map(|each| each.number + 1)
                    .max();
                for mut entry in entries {
                    entry.number +=
                        taken.filter(|_| entry.holder == Holder::Communicator).unwrap_or(0);
                    both.push(entry);
                }
                known.ledger = self.ledgers.len();
                self.ledgers.push(both);
                continue;
            }
            let machine =
                |device: &crate::snapshot::DeviceState| device.id.as_ref().map(|id| id.0.clone());
            let neighbour = self.devices.iter().find(|known| machine(known) == machine(&device));
            device.node = neighbour.map_or_else(
                || self.devices.iter().map(|known| known.node.saturating_add(1)).max().unwrap_or(0),
                |known| known.node,
            );
            device.ledger = self.ledgers.len();
            self.ledgers.push(entries);
            self.devices.push(device);
        }
        for mut rank_state in other.ranks {
            rank_state.device = numbers.get(rank_state.device as usize).copied().unwrap_or(0);
            self.ranks.push(rank_state);
        }
        self.ranks.sort_by_key(|rank_state| rank_state.rank);
        self.ranks.dedup_by_key(|rank_state| rank_state.rank);
        for mut group in other.groups {
            let channels = group.members.iter_mut().flat_map(|member| &mut member.channels);
            for channel in channels {
                channel.call = channel.call.saturating_add(first_call);
            }
            match self.groups.iter_mut().find(|known| known.id.is_some() && known.id == group.id) {
                Some(known) => {
                    known.members.append(&mut group.members);
                    known.members.sort_by_key(|member| member.rank);
                    known.failure = known.failure.take().or(group.failure);
                    known.culprit = known.culprit.or(group.culprit);
                    known.is_leaked |= group.is_leaked;
                }
                None => self.groups.push(group),
            }
        }
        self.calls.extend(other.calls);
        self.links.extend(other.links);
        for warning in other.warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
        self.recent.extend(other.recent);
        self.diagnosis = self.diagnosis.take().or(other.diagnosis);
    }

    /// The first process with all that communicators link it to, and then the others.
    pub fn job_of_the_first<T>(
        mut all: Vec<T>,
        snapshot: impl Fn(&T) -> &Self,
    ) -> (Vec<T>, Vec<T>) {
        let mut own = Vec::from_iter(all.drain(..all.len().min(1)));
        let mut done = 0;
        while let Some(known) = own.get(done).map(&snapshot) {
            let peers: Vec<_> =
                all.extract_if(.., |other| known.is_linked_to(snapshot(other))).collect();
            own.extend(peers);
            done += 1;
        }
        (own, all)
    }

    fn is_linked_to(&self, other: &Self) -> bool {
        let is_shared =
            |own: &Group| own.id.is_some() && other.groups.iter().any(|theirs| theirs.id == own.id);
        // Before their first communicator, all that is known is whom they wait for.
        let waits_alike = |(own, theirs): (&RankState, &RankState)| {
            matches!(own.state, HostState::Initializing { .. })
                && own.state == theirs.state
                && own.rank != theirs.rank
        };
        self.groups.iter().any(is_shared)
            || self.ranks.first().zip(other.ranks.first()).is_some_and(waits_alike)
    }
}

//! One snapshot of a job from those of its processes.

use super::{Holder, Snapshot};

impl Snapshot {
    /// Takes in what another process has seen. The diagnosis is left for the caller to make anew.
    pub fn merge(&mut self, other: Self) {
        let first_call = self.calls.len();
        let mut numbers = Vec::new();
        for mut device in other.devices {
            let holdings = other.ledgers.get(device.ledger).cloned().unwrap_or_default();
            let on_device = |holdings: &[super::Holding]| -> u64 {
                holdings.iter().filter(|each| !each.on_host).map(|each| each.bytes).sum()
            };
            let same =
                self.devices.iter().position(|known| known.id.is_some() && known.id == device.id);
            numbers.push(same.unwrap_or(self.devices.len()) as u32);
            if let Some(known) = same.map(|at| &mut self.devices[at]) {
                // Each process has taken the other's memory for a stranger's.
                known.context_bytes = known.context_bytes.saturating_sub(on_device(&holdings));
                let mut both = self.ledgers.get(known.ledger).cloned().unwrap_or_default();
                let taken = both
                    .iter()
                    .filter(|each| each.holder == Holder::Communicator)
                    .map(|each| each.number + 1)
                    .max();
                for mut holding in holdings {
                    holding.number +=
                        taken.filter(|_| holding.holder == Holder::Communicator).unwrap_or(0);
                    both.push(holding);
                }
                known.ledger = self.ledgers.len();
                self.ledgers.push(both);
                continue;
            }
            let machine = |device: &super::Device| device.id.as_ref().map(|id| id.0.clone());
            let neighbour = self.devices.iter().find(|known| machine(known) == machine(&device));
            device.node = neighbour.map_or_else(
                || self.devices.iter().map(|known| known.node.saturating_add(1)).max().unwrap_or(0),
                |known| known.node,
            );
            device.ledger = self.ledgers.len();
            self.ledgers.push(holdings);
            self.devices.push(device);
        }
        for mut worker in other.ranks {
            worker.device = numbers.get(worker.device as usize).copied().unwrap_or(0);
            self.ranks.push(worker);
        }
        self.ranks.sort_by_key(|worker| worker.rank);
        self.ranks.dedup_by_key(|worker| worker.rank);
        for mut group in other.groups {
            let channels = group.members.iter_mut().flat_map(|member| &mut member.channels);
            channels.for_each(|channel| channel.call = channel.call.saturating_add(first_call));
            match self.groups.iter_mut().find(|known| known.id.is_some() && known.id == group.id) {
                Some(known) => {
                    known.members.append(&mut group.members);
                    known.members.sort_by_key(|member| member.rank);
                    (known.failure, known.is_leaked) = (
                        known.failure.take().or(group.failure),
                        known.is_leaked || group.is_leaked,
                    );
                }
                None => self.groups.push(group),
            }
        }
        self.calls.extend(other.calls);
        self.links.extend(other.links);
        self.warnings.extend(other.warnings);
        self.recent.extend(other.recent);
        self.diagnosis = self.diagnosis.take().or(other.diagnosis);
    }

    /// Whether the two processes have a communicator in common.
    pub fn is_of_one_job_with(&self, other: &Self) -> bool {
        self.groups
            .iter()
            .any(|own| own.id.is_some() && other.groups.iter().any(|theirs| theirs.id == own.id))
    }
}

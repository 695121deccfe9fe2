//! A rank's communicators, by the names that the workload gives them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringwright_engine::comm::Communicator;
use ringwright_types::{Error, Result};
use ringwright_workloads::{Group, GroupPlace};
use rustc_hash::FxHashMap;

use super::record::CommunicatorRecord;

pub struct Member {
    pub group: Arc<Group>,
    pub place: GroupPlace,
    pub communicator: Communicator,
}

#[derive(Default)]
pub struct Groups {
    members: Vec<Member>,
    /// How often each `group` step has run, which tells its communicators apart.
    times_made: FxHashMap<u32, u64>,
    /// The largest destroyed communicator of each `group` step.
    destroyed: BTreeMap<u32, CommunicatorRecord>,
}

impl Member {
    fn record(&self) -> CommunicatorRecord {
        let id = self.communicator.id();
        let bytes = self.communicator.bytes();
        CommunicatorRecord {
            group: self.group.clone(),
            id,
            ranks: self.place.ranks,
            bytes,
            leaked: self.communicator.status().is_leaked(),
        }
    }
}

impl Groups {
    /// The id of the next communicator of this step and set. A name that is reused is forgotten.
    pub fn next_id(&mut self, group: &Group, set: u32) -> u128 {
        self.forget(&group.name);
        let times = self.times_made.entry(group.number).or_default();
        *times += 1;
        u128::from(*times) << 64 | u128::from(group.number) << 32 | u128::from(set)
    }

    pub fn is_new(&self) -> bool {
        self.times_made.is_empty()
    }

    pub fn add(&mut self, group: Arc<Group>, place: GroupPlace, communicator: Communicator) {
        // Most ranks of a large simulation have one, and room for four would be a tenth of its memory.
        self.members.reserve_exact(usize::from(self.members.is_empty()));
        self.members.push(Member { group, place, communicator });
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.members.iter().rposition(|member| {
            !member.communicator.status().is_leaked() && *member.group.name == *name
        })
    }

    pub fn named(&mut self, name: &str) -> Result<&mut Member> {
        let missing = || Error::Invalid(format!("this rank has no group `{name}` at this point"));
        let index = self.position(name).ok_or_else(missing)?;
        Ok(&mut self.members[index])
    }

    pub fn with_id(&mut self, id: u128) -> Result<&mut Member> {
        let member = self.members.iter_mut().rfind(|member| member.communicator.id() == id);
        member
            .ok_or_else(|| Error::Invalid("the graph uses a group that has been destroyed".into()))
    }

    pub fn forget(&mut self, name: &str) {
        if let Some(index) = self.position(name) {
            self.members[index].communicator.status().mark_leaked();
        }
    }

    pub fn destroy(&mut self, name: &str) {
        if let Some(index) = self.position(name) {
            let record = self.members.remove(index).record();
            let largest =
                self.destroyed.entry(record.group.number).or_insert_with(|| record.clone());
            largest.bytes = largest.bytes.max(record.bytes);
        }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Member> {
        self.members.iter()
    }

    /// Those alive, and one for each step whose communicators are all destroyed.
    pub fn records(&self) -> Vec<CommunicatorRecord> {
        let is_gone = |record: &&CommunicatorRecord| {
            self.members.iter().all(|member| member.group.number != record.group.number)
        };
        let mut records: Vec<_> = self
            .members
            .iter()
            .map(Member::record)
            .chain(self.destroyed.values().filter(is_gone).cloned())
            .collect();
        records.sort_by_key(|record| record.group.number);
        records.shrink_to_fit();
        records
    }
}

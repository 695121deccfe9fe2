//! What a snapshot shows of who waits for whom, whichever source it is from.

use ringwright_types::Rank;
use ringwright_types::operation::Collective;

use super::words;
use crate::snapshot::{CallInfo, Fault, Group, HostState, Member, Snapshot, WaitKind};

/// A call that some ranks are in and have not finished.
pub struct Wait<'a> {
    pub group: &'a Group,
    pub group_name: &'a str,
    /// `None` while the group is being made.
    pub call: Option<&'a CallInfo>,
    pub kind: WaitKind,
    pub waiters: Vec<Rank>,
    /// How many ranks are in the call, whether or not they are known to wait.
    pub present: usize,
    /// It is empty if every rank that can be seen has arrived.
    pub awaited: Vec<Rank>,
    /// Ranks of the call that have left no record.
    pub unseen: Vec<Rank>,
    /// Whether its ranks are connecting, which takes long in a large job.
    pub is_connecting: bool,
}

/// Some ranks, and what is wrong with them. Without ranks, the evidence does not say who is at fault.
pub struct Finding<'a> {
    pub kind: Fault,
    pub ranks: Vec<Rank>,
    pub cause: String,
    pub remedies: Vec<String>,
    pub call: Option<&'a CallInfo>,
}

#[derive(Default)]
pub struct Evidence<'a> {
    pub waits: Vec<Wait<'a>>,
    pub findings: Vec<Finding<'a>>,
}

impl<'a> Wait<'a> {
    pub fn new(group: &'a Group, call: Option<&'a CallInfo>, waiters: Vec<Rank>) -> Self {
        Self {
            group,
            group_name: &group.name,
            call,
            kind: WaitKind::Handshake,
            present: waiters.len(),
            waiters,
            awaited: Vec::new(),
            unseen: Vec::new(),
            is_connecting: false,
        }
    }

    pub fn activity(&self) -> String {
        words::activity(self.group_name, self.call)
    }
}

impl<'a> Finding<'a> {
    pub fn new(kind: Fault, ranks: Vec<Rank>, cause: String, remedies: &[&str]) -> Self {
        let remedies = remedies.iter().map(|&remedy| remedy.into()).collect();
        Self { kind, ranks, cause, remedies, call: None }
    }

    pub fn at(self, call: Option<&'a CallInfo>) -> Self {
        Self { call, ..self }
    }
}

/// Whether no rank can finish the call before all have started it.
pub fn needs_all(call: &CallInfo) -> bool {
    let collective = call.name.parse::<Collective>();
    collective.is_ok_and(|collective| !collective.has_root() && collective != Collective::SendRecv)
}

impl<'a> Evidence<'a> {
    pub fn of(job: &'a Snapshot) -> Self {
        let mut evidence = Self::default();
        for group in &job.groups {
            evidence.add_channels(job, group);
            evidence.add_absentees(job, group);
        }
        evidence.add_creations(job);
        evidence.add_queues(job);
        evidence
    }

    fn add_channels(&mut self, job: &'a Snapshot, group: &'a Group) {
        for member in group.members.iter().filter(|member| member.queue.is_none()) {
            let mut seen = Vec::new();
            for channel in &member.channels {
                let Some(wait @ (kind, peer)) = channel.wait else { continue };
                let Some(call) = job.calls.get(channel.call) else { continue };
                if peer != member.rank && !seen.contains(&wait) {
                    seen.push(wait);
                    let wait = Wait::new(group, Some(call), vec![member.rank]);
                    self.waits.push(Wait { kind, awaited: vec![peer], ..wait });
                }
            }
        }
    }

    /// A channel names only one of the ranks that have not arrived. This adds the others.
    fn add_absentees(&mut self, job: &'a Snapshot, group: &'a Group) {
        let call_of = |member: &Member, must_wait: bool| {
            let waits = |wait| matches!(wait, Some((WaitKind::Handshake, _)));
            let channels =
                member.channels.iter().filter(|channel| !must_wait || waits(channel.wait));
            channels.filter_map(|channel| job.calls.get(channel.call)).find(|call| needs_all(call))
        };
        let members = || group.members.iter().filter(|member| member.queue.is_none());
        let Some(call) = members().find_map(|member| call_of(member, true)) else { return };
        let waiters = members().filter(|member| call_of(member, true).is_some());
        let (present, absent): (Vec<_>, Vec<_>) =
            members().partition(|member| call_of(member, false).is_some());
        // A failure takes ranks out of the call too.
        let has_never_come = |&rank: &Rank| {
            group.failure.is_none() || job.state_of(rank) == Some(&HostState::Finished)
        };
        let awaited =
            Vec::from_iter(absent.iter().map(|member| member.rank).filter(has_never_come));
        if !awaited.is_empty() {
            let wait = Wait::new(group, Some(call), waiters.map(|member| member.rank).collect());
            self.waits.push(Wait { present: present.len(), awaited, ..wait });
        }
    }

    fn add_creations(&mut self, job: &'a Snapshot) {
        static NOT_MADE_YET: std::sync::LazyLock<Group> = std::sync::LazyLock::new(Group::default);
        for rank_state in &job.ranks {
            if let HostState::Initializing { group, missing_rank } = &rank_state.state
                && *missing_rank != rank_state.rank
            {
                let wait = Wait::new(&NOT_MADE_YET, None, vec![rank_state.rank]);
                self.waits.push(Wait { group_name: group, awaited: vec![*missing_rank], ..wait });
            }
        }
    }
}

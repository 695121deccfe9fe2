//! Reading a snapshot from ledgers and progress records, without holding any channel up.

use std::sync::Arc;

use ringwright_telemetry::snapshot::{
    CallInfo, Channel, Condition, DeviceState, Group, Holder, LinkState, Member, MemoryEntry,
    RankState, Snapshot, WaitKind,
};
use ringwright_types::operation::{Collective, Operation};
use ringwright_types::{Error, Rank};
use rustc_hash::FxHashMap;

use super::context::Context;
use super::status::CommStatus;
use crate::algorithms::point_to_point::Role;
use crate::memory::ledger::Owner;
use crate::protocol::progress::Awaited;
use crate::protocol::{DevComm, MemoryKind, PadSet};
use crate::tuner::PlanQuery;

const MAX_WARNINGS: usize = 8;

/// The contexts on one device.
pub type DeviceContexts<'a> = &'a [Arc<Context>];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CallKey {
    operation: Operation,
    role: Option<Role>,
    tag: u64,
    ranks: u32,
}

/// A snapshot in the making. Each map leads to what the snapshot already has.
struct Observer<'a> {
    snapshot: Snapshot,
    describe_tag: &'a dyn Fn(u64) -> String,
    ledgers: FxHashMap<Vec<MemoryEntry>, usize>,
    groups: FxHashMap<u128, usize>,
    nodes: FxHashMap<u64, u32>,
    calls: FxHashMap<CallKey, usize>,
}

/// `describe_tag` says where in the program the batch with a tag was launched.
pub fn observe<'a>(
    devices: impl Iterator<Item = DeviceContexts<'a>>,
    describe_tag: &dyn Fn(u64) -> String,
) -> Snapshot {
    let mut observer = Observer {
        snapshot: Snapshot::default(),
        describe_tag,
        ledgers: FxHashMap::default(),
        groups: FxHashMap::default(),
        nodes: FxHashMap::default(),
        calls: FxHashMap::default(),
    };
    for contexts in devices {
        observer.add_device(contexts);
    }
    let mut snapshot = observer.snapshot;
    snapshot.ranks.sort_by_key(|each| each.rank);
    snapshot.ranks.dedup_by_key(|each| each.rank);
    for group in &mut snapshot.groups {
        group.members.sort_by_key(|member| member.rank);
    }
    snapshot
}

/// The device's ledgers, with one entry for all blocks of one holder, purpose and size.
fn memory_entries(contexts: DeviceContexts, statuses: &[Arc<CommStatus>]) -> Vec<MemoryEntry> {
    // A communicator that is being set up, or that peers still hold, has no status.
    let mut communicators = FxHashMap::<u128, (u32, Option<&CommStatus>)>::default();
    for status in statuses {
        let number = communicators.len() as u32;
        communicators.entry(status.info.id).or_insert((number, Some(status)));
    }
    let mut merged = Vec::<MemoryEntry>::new();
    let mut indices = FxHashMap::default();
    let entries = contexts.iter().flat_map(|context| context.memory.entries());
    for entry in entries.filter(|entry| entry.bytes > 0) {
        let next_number = communicators.len() as u32;
        let (number, status) = match &entry.owner {
            Owner::Communicator(comm) => {
                *communicators.entry(comm.id).or_insert((next_number, None))
            }
            Owner::User | Owner::Shared => (0, None),
        };
        let (holder, name) = match entry.owner {
            Owner::User => (Holder::User, "user".into()),
            Owner::Shared => (Holder::Pool, "pools".into()),
            Owner::Communicator(comm) => (Holder::Communicator, comm.name.clone()),
        };
        let key = (holder, number, entry.purpose.clone(), entry.kind, entry.bytes / entry.count);
        let index = *indices.entry(key).or_insert(merged.len());
        if index == merged.len() {
            merged.push(MemoryEntry {
                holder,
                number,
                name,
                origin: status.map(|status| status.info.origin.clone()).unwrap_or_default(),
                is_leaked: status.is_some_and(CommStatus::is_leaked),
                purpose: entry.purpose.into(),
                on_host: entry.kind == MemoryKind::Host,
                blocks: 0,
                bytes: 0,
            });
        }
        merged[index].blocks += entry.count;
        merged[index].bytes += entry.bytes;
    }
    merged
}

fn culprit(error: &Error) -> Option<Rank> {
    match *error {
        Error::Mismatch { rank, peer, .. } => Some(rank.max(peer)),
        Error::Timeout { rank, .. }
        | Error::Network { rank, .. }
        | Error::Aborted { rank }
        | Error::Left { rank }
        | Error::Died { rank } => Some(rank),
        _ => None,
    }
}

fn wait_kind(awaited: Awaited) -> WaitKind {
    match awaited {
        Awaited::Handshake => WaitKind::Handshake,
        Awaited::Semaphore => WaitKind::Semaphore,
        Awaited::Scratch => WaitKind::Scratch,
        Awaited::Quiesce => WaitKind::Quiesce,
    }
}

impl Observer<'_> {
    fn add_device(&mut self, contexts: DeviceContexts) {
        let first = &contexts[0];
        let device = self.snapshot.devices.len() as u32;
        let statuses: Vec<_> = contexts.iter().flat_map(|each| each.communicators()).collect();
        let next_node = self.nodes.len() as u32;
        let node = *self.nodes.entry(first.location.node).or_insert(next_node);
        let ledger = self.add_ledger(memory_entries(contexts, &statuses));
        let listed: u64 = contexts.iter().map(|context| context.memory.totals().all).sum();
        let memory = first.device.allocator().memory_info().ok();
        let used = memory.map_or(0, |memory| memory.total.saturating_sub(memory.free));
        // Only the snapshots of several processes are ever merged, and need ids for that.
        let has_id = statuses.iter().any(|status| status.dev_comm.comm_topology.has_bootstrap());
        let id = (format!("{:x}", first.location.node), format!("{:x}", first.location.device));
        self.snapshot.devices.push(DeviceState {
            id: has_id.then_some(id),
            name: first.device.capabilities().name.as_str().into(),
            node,
            capacity_bytes: memory.map_or(0, |memory| memory.total),
            budget_bytes: first.config.budget,
            context_bytes: used.saturating_sub(listed),
            ledger,
        });
        if statuses.iter().any(|status| status.has_fallen_back()) {
            self.snapshot.links.push(LinkState {
                node: Some(node),
                name: format!("gpu{device} to its peers").into(),
                condition: Condition::FallenBack,
                ..LinkState::default()
            });
        }
        for context in contexts {
            for status in context.communicators() {
                let rank = status.info.world_rank;
                self.snapshot.ranks.push(RankState { rank, device, ..RankState::default() });
                self.add_member(context, &status);
            }
        }
    }

    /// Devices that hold the same share one ledger, which keeps a large cluster's snapshot small.
    fn add_ledger(&mut self, entries: Vec<MemoryEntry>) -> usize {
        let ledgers = &mut self.snapshot.ledgers;
        *self.ledgers.entry(entries).or_insert_with_key(|entries| {
            ledgers.push(entries.clone());
            ledgers.len() - 1
        })
    }

    fn add_member(&mut self, context: &Context, status: &CommStatus) {
        let CommStatus { info, dev_comm, .. } = status;
        let member = self.member(context, status);
        let groups = &mut self.snapshot.groups;
        let index = *self.groups.entry(info.id).or_insert(groups.len());
        if index == groups.len() {
            groups.push(Group {
                id: dev_comm.comm_topology.has_bootstrap().then(|| format!("{:x}", info.id)),
                name: info.name.clone(),
                origin: info.origin.clone(),
                ranks: info.ranks,
                through_host: info.ranks > 1 && dev_comm.layout.memory_kind == MemoryKind::Host,
                ..Group::default()
            });
        }
        let group = &mut groups[index];
        group.is_leaked |= status.is_leaked();
        group.members.push(member);
        // A rank's own leaving is no failure.
        if let Err(error) = status.check()
            && error != (Error::Left { rank: info.rank })
            && group.failure.is_none()
        {
            let error = error.renumbered(|rank| dev_comm.comm_topology.world_ranks[rank as usize]);
            group.failure = Some(error.to_string());
            group.culprit = culprit(&error);
        }
        if info.rank == 0 {
            let warnings = &mut self.snapshot.warnings;
            for fallback in &status.fallbacks {
                let warning = format!("group `{}` {fallback}", group.name);
                if warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
                    warnings.push(warning);
                }
            }
        }
    }

    fn member(&mut self, context: &Context, status: &CommStatus) -> Member {
        let dev_comm = &*status.dev_comm;
        let world_ranks = &dev_comm.comm_topology.world_ranks;
        let first_send = dev_comm.layout.first_row(PadSet::Send);
        let first_receive = dev_comm.layout.first_row(PadSet::Receive);
        let mut member = Member { rank: status.info.world_rank, ..Member::default() };
        for (row, record) in (0..).zip(status.progress().unwrap_or_default()) {
            member.moved_bytes = member.moved_bytes.wrapping_add(record.moved);
            let Some(operation) = record.operation else { continue };
            let (role, number) = if row >= first_receive {
                (Some(Role::Receive), row - first_receive)
            } else if row >= first_send {
                (Some(Role::Send), row - first_send)
            } else {
                ((operation.collective == Collective::SendRecv).then_some(Role::Local), row)
            };
            let key = CallKey { operation, role, tag: record.tag, ranks: status.info.ranks };
            let wait =
                record.wait.map(|(awaited, peer)| (wait_kind(awaited), world_ranks[peer as usize]));
            member.channels.push(Channel {
                number,
                call: self.add_call(context, dev_comm, key),
                share_done: record.share_done,
                moved_bytes: record.moved,
                wait,
            });
        }
        member
    }

    fn add_call(&mut self, context: &Context, dev_comm: &DevComm, key: CallKey) -> usize {
        let CallKey { operation, role, tag, ranks } = key;
        let calls = &mut self.snapshot.calls;
        *self.calls.entry(key).or_insert_with(|| {
            let execution_plan = context.tuner.execution_plan(&PlanQuery {
                operation,
                role,
                algorithm: None,
                rank: dev_comm.rank,
                comm_topology: &dev_comm.comm_topology,
                layout: &dev_comm.layout,
            });
            let name = match role {
                Some(Role::Send) => "send",
                Some(Role::Receive) => "recv",
                Some(Role::Local) | None => operation.collective.name(),
            };
            let protocol = execution_plan.protocol_name(false);
            calls.push(CallInfo {
                name: name.into(),
                bytes: operation.size(ranks),
                algorithm: format!("{}, {}", execution_plan.algorithm, protocol),
                place: (self.describe_tag)(tag),
                arguments: String::new(),
            });
            calls.len() - 1
        })
    }
}

//! Reading a snapshot from ledgers and progress records, without holding any lane up.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    Call, Channel, Condition, Device, Group, Holder, Holding, Link, Member, Snapshot, Worker,
};
use crate::algorithms::point_to_point::Role;
use crate::arena::Mailboxes;
use crate::communicator::Health;
use crate::context::Context;
use crate::device::Residence;
use crate::ledger::Owner;
use crate::operation::Operation;
use crate::{Error, Rank, policy};

const MAX_WARNINGS: usize = 8;

/// The contexts on one device.
pub type Site<'a> = &'a [Arc<Context>];

struct Observer<'a> {
    snapshot: Snapshot,
    place: &'a dyn Fn(u64) -> String,
    ledgers: FxHashMap<Vec<Holding>, usize>,
    groups: FxHashMap<u128, usize>,
    nodes: FxHashMap<u64, u32>,
    calls: FxHashMap<(Operation, Option<Role>, u64, u32), usize>,
}

/// `place` puts a launch's tag into words.
pub fn observe<'a>(
    sites: impl Iterator<Item = Site<'a>>,
    place: &dyn Fn(u64) -> String,
) -> Snapshot {
    let (snapshot, ledgers, groups, nodes, calls) = Default::default();
    let mut observer = Observer { snapshot, place, ledgers, groups, nodes, calls };
    sites.for_each(|site| observer.add_device(site));
    let mut snapshot = observer.snapshot;
    snapshot.ranks.sort_by_key(|worker| worker.rank);
    snapshot.ranks.dedup_by_key(|worker| worker.rank);
    snapshot.groups.iter_mut().for_each(|group| group.members.sort_by_key(|member| member.rank));
    snapshot
}

fn holdings(site: Site, communicators: &[Arc<Health>]) -> Vec<Holding> {
    let mut known = FxHashMap::<u128, (u32, Option<&Health>)>::default();
    for health in communicators {
        let number = known.len() as u32;
        known.entry(health.identity.id).or_insert((number, Some(health)));
    }
    let (mut all, mut positions) = (Vec::<Holding>::new(), FxHashMap::default());
    for entry in site.iter().flat_map(|context| context.entries()).filter(|entry| entry.bytes > 0) {
        let next = known.len() as u32;
        let (holder, name, (number, health)) = match entry.owner {
            Owner::User => (Holder::User, "user".into(), (0, None)),
            Owner::Shared => (Holder::Pool, "pools".into(), (0, None)),
            Owner::Communicator { id, name } => {
                (Holder::Communicator, name, *known.entry(id).or_insert((next, None)))
            }
        };
        let kind =
            (holder, number, entry.purpose.clone(), entry.residence, entry.bytes / entry.count);
        let position = *positions.entry(kind).or_insert(all.len());
        if position == all.len() {
            all.push(Holding {
                holder,
                number,
                name,
                origin: health.map(|health| health.identity.origin.clone()).unwrap_or_default(),
                is_leaked: health.is_some_and(Health::is_leaked),
                purpose: entry.purpose,
                on_host: entry.residence == Residence::Host,
                blocks: 0,
                bytes: 0,
            });
        }
        all[position].blocks += entry.count;
        all[position].bytes += entry.bytes;
    }
    all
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

impl Observer<'_> {
    fn add_device(&mut self, site: Site) {
        let (first, device) = (&site[0], self.snapshot.devices.len() as u32);
        let communicators: Vec<_> = site.iter().flat_map(|each| each.communicators()).collect();
        let is_shared =
            communicators.iter().any(|health| !health.seat.members.addresses.is_empty());
        let next_node = self.nodes.len() as u32;
        let node = *self.nodes.entry(first.location.node).or_insert(next_node);
        let ledgers = &mut self.snapshot.ledgers;
        let ledger =
            *self.ledgers.entry(holdings(site, &communicators)).or_insert_with_key(|new| {
                ledgers.push(new.clone());
                ledgers.len() - 1
            });
        let listed: u64 = site.iter().map(|context| context.totals().all).sum();
        let (capacity_bytes, used) = (first.device.memory())
            .map_or((0, 0), |memory| (memory.total, memory.total.saturating_sub(memory.free)));
        self.snapshot.devices.push(Device {
            id: is_shared.then(|| {
                (format!("{:x}", first.location.node), format!("{:x}", first.location.device))
            }),
            name: first.device.info().name.as_str().into(),
            node,
            capacity_bytes,
            budget_bytes: first.config.budget,
            context_bytes: used.saturating_sub(listed),
            ledger,
        });
        if communicators.iter().any(|health| health.has_fallen_back()) {
            self.snapshot.links.push(Link {
                node: Some(node),
                name: format!("gpu{device} to its peers").into(),
                condition: Condition::FallenBack,
                ..Link::default()
            });
        }
        for health in &communicators {
            let rank = health.identity.world_rank;
            self.snapshot.ranks.push(Worker { rank, device, ..Worker::default() });
            self.add_member(health);
        }
    }

    fn add_member(&mut self, health: &Health) {
        let (identity, seat) = (&health.identity, &health.seat);
        let world = |rank: Rank| seat.members.world_ranks[rank as usize];
        let mut member = Member { rank: identity.world_rank, ..Member::default() };
        for (row, record) in (0..).zip(health.progress().unwrap_or_default()) {
            member.moved_bytes = member.moved_bytes.wrapping_add(record.moved);
            let Some(operation) = record.operation else { continue };
            let sets = [(Mailboxes::Receive, Role::Receive), (Mailboxes::Send, Role::Send)];
            let set = sets.into_iter().find(|(set, _)| row >= seat.layout.first_row(*set));
            let is_transfer = operation.collective == crate::operation::Collective::SendRecv;
            let role = set.map(|set| set.1).or(is_transfer.then_some(Role::Local));
            member.channels.push(Channel {
                number: row - set.map_or(0, |(set, _)| seat.layout.first_row(set)),
                call: self.call(health, operation, role, record.tag),
                share_done: record.share_done,
                moved_bytes: record.moved,
                wait: record.wait.map(|(awaited, peer)| (awaited, world(peer))),
            });
        }
        let groups = &mut self.snapshot.groups;
        let position = *self.groups.entry(identity.id).or_insert(groups.len());
        if position == groups.len() {
            groups.push(Group {
                id: (!seat.members.addresses.is_empty()).then(|| format!("{:x}", identity.id)),
                name: identity.name.clone(),
                origin: identity.origin.clone(),
                ranks: identity.ranks,
                through_host: identity.ranks > 1 && seat.layout.residence == Residence::Host,
                ..Group::default()
            });
        }
        let group = &mut groups[position];
        let is_orderly =
            |error: &Error| matches!(error, Error::Left { rank } if *rank == seat.rank);
        let failure = health.status().err().filter(|error| !is_orderly(error));
        if let Some(error) = failure.filter(|_| group.failure.is_none()) {
            let error = error.renumbered(world);
            (group.failure, group.culprit) = (Some(error.to_string()), culprit(&error));
        }
        for warning in
            health.concessions.iter().map(|each| format!("group `{}` {each}", group.name))
        {
            let warnings = &mut self.snapshot.warnings;
            if seat.rank == 0 && warnings.len() < MAX_WARNINGS && !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
        group.is_leaked |= health.is_leaked();
        group.members.push(member);
    }

    fn call(
        &mut self,
        health: &Health,
        operation: Operation,
        role: Option<Role>,
        tag: u64,
    ) -> usize {
        let (seat, calls) = (&health.seat, &mut self.snapshot.calls);
        *self.calls.entry((operation, role, tag, seat.layout.ranks)).or_insert_with(|| {
            let (rank, members, layout) = (seat.rank, &seat.members, &seat.layout);
            let policy = &health.identity.context.policy;
            let routine = policy.routine(&policy::Call {
                operation,
                role,
                algorithm: None,
                rank,
                members,
                layout,
            });
            let name = match role {
                Some(Role::Send) => "send",
                Some(Role::Receive) => "recv",
                _ => operation.collective.name(),
            };
            let path = routine.protocol.unwrap_or(routine.plan.path.name());
            calls.push(Call {
                name: name.into(),
                bytes: operation.size(layout.ranks),
                algorithm: format!("{}, {path}", routine.algorithm),
                place: (self.place)(tag),
            });
            calls.len() - 1
        })
    }
}

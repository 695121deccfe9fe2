//! Telling a stalled job from a busy one, by comparing its snapshots over time.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ringwright_types::Rank;

use crate::snapshot::{CallKind, CallState, Diagnosis, Group, HostState, Member, Snapshot};

/// Waits that have not changed for this long are worth a diagnosis.
const STALLED_AFTER: Duration = Duration::from_secs(1);
/// A call queue shows no progress within a call, and NCCL connects during its first ones.
const QUEUE_STALLED_AFTER: Duration = Duration::from_secs(3);
/// A member counts as moving for this long after it has got further.
const MOVING_FOR: Duration = Duration::from_millis(1500);

/// What changes when a member gets further, and not when its host only queues more calls.
#[derive(Clone, Copy, PartialEq)]
struct Progress {
    moved_bytes: u64,
    channels: usize,
    shares: f32,
    /// From a call queue: its first unfinished call, or else its last collective.
    position: Option<(u64, CallKind)>,
    delivered: u64,
}

/// A group's id or its place in the snapshot, and a rank.
type MemberKey = (Result<String, usize>, Rank);

#[derive(Default)]
pub struct StallDetector {
    /// Each member's progress, and since when it has been the same.
    members: HashMap<MemberKey, (Progress, Instant)>,
    /// A rank that waits for others to create a communicator, and since when one has.
    initializing: Option<(Rank, Instant)>,
    oldest: Option<OldestWait>,
}

#[derive(Clone, Copy)]
struct OldestWait {
    since: Instant,
    waiter: Rank,
    is_stalled: bool,
}

impl Member {
    fn is_waiting(&self) -> bool {
        let is_in_a_call = |state| !matches!(state, CallState::Queued | CallState::Finished);
        self.channels.iter().any(|channel| channel.wait.is_some())
            || self.queue.iter().flat_map(|queue| &queue.calls).any(|call| is_in_a_call(call.state))
    }

    fn progress(&self) -> Progress {
        let position = self.queue.as_ref().map(|queue| {
            let idle = (u64::MAX, CallKind::Collective(queue.issued));
            queue.unfinished().next().map_or(idle, |call| (call.order, call.kind))
        });
        Progress {
            moved_bytes: self.moved_bytes,
            channels: self.channels.len(),
            shares: self.channels.iter().map(|channel| channel.share_done).sum(),
            position,
            delivered: self.queue.as_ref().map_or(0, |queue| queue.delivered),
        }
    }
}

impl Group {
    pub fn first_waiter(&self) -> Option<Rank> {
        self.members.iter().find(|member| member.is_waiting()).map(|member| member.rank)
    }
}

impl StallDetector {
    /// Takes in the next snapshot, and gives it a diagnosis if the same waits have gone on.
    pub fn diagnose(&mut self, snapshot: &mut Snapshot) {
        self.update(snapshot, Instant::now());
        let Some(oldest) = self.oldest.filter(|oldest| oldest.is_stalled) else { return };
        // One process's call queues may explain nothing, where those of all processes do.
        let is_partial = |group: &Group| {
            group.members.len() < group.ranks as usize
                && group.members.iter().any(|member| member.queue.is_some())
        };
        let unexplained = || snapshot.groups.iter().any(is_partial).then(Diagnosis::default);
        snapshot.diagnosis = snapshot.explain_waits(Some(oldest.waiter)).or_else(unexplained);
        if let Some(diagnosis) = &mut snapshot.diagnosis {
            diagnosis.headline = format!("stuck for at least {} s", self.stalled_for().as_secs());
        }
    }

    /// For how long the oldest wait has been seen not to move.
    pub fn stalled_for(&self) -> Duration {
        self.oldest.map_or(Duration::ZERO, |oldest| oldest.since.elapsed())
    }

    fn update(&mut self, snapshot: &mut Snapshot, now: Instant) {
        let earlier = std::mem::take(&mut self.members);
        let mut waits = Vec::new();
        for (number, group) in snapshot.groups.iter_mut().enumerate() {
            let waiter = group.first_waiter();
            let mut last_change = None;
            let mut limit = STALLED_AFTER;
            for member in &mut group.members {
                let key = (group.id.clone().ok_or(number), member.rank);
                let progress = member.progress();
                let unchanged = earlier.get(&key).filter(|(known, _)| *known == progress);
                let since = unchanged.map_or(now, |(_, since)| *since);
                if let Some(queue) = &mut member.queue {
                    queue.is_moving = now - since < MOVING_FOR;
                    limit = QUEUE_STALLED_AFTER;
                }
                // An idle group's time does not count towards a wait that begins later.
                if waiter.is_some() || member.queue.is_some() {
                    self.members.insert(key, (progress, since));
                }
                last_change = last_change.max(Some(since));
            }
            let wait =
                |(waiter, since)| OldestWait { since, waiter, is_stalled: now - since >= limit };
            waits.extend(waiter.zip(last_change).map(wait));
        }
        let since = self.initializing.map_or(now, |(_, since)| since);
        let mut ranks = snapshot.ranks.iter();
        let waiter = ranks.find(|each| matches!(each.state, HostState::Initializing { .. }));
        self.initializing = waiter.map(|waiter| (waiter.rank, since));
        let is_stalled = now - since >= STALLED_AFTER;
        waits.extend(waiter.map(|waiter| OldestWait { since, waiter: waiter.rank, is_stalled }));
        self.oldest = waits.into_iter().min_by_key(|wait| (wait.since, wait.waiter));
    }
}

//! Snapshots of a simulation, spread evenly over its events however long it turns out to be.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ringwright_sim::quirks::Quirk;
use ringwright_sim::{Simulation, StreamActivity, Time};
use ringwright_telemetry::snapshot::{Condition, LinkState, Snapshot, Span};
use ringwright_workloads::Workload;

/// Ranks times frames, which bounds a recorder's memory.
const RANK_FRAMES: usize = 200_000;
/// A frame keeps the links that are not healthy, and then the busiest.
const MAX_LINKS: usize = 2048;

pub struct SnapshotRecorder {
    /// Each snapshot, with the time for which every link had been busy by then.
    frames: Vec<(Snapshot, Vec<Time>)>,
    most: usize,
    /// Events from one frame to the next.
    pub stride: u64,
}

impl SnapshotRecorder {
    pub fn new(ranks: u32) -> Self {
        Self {
            frames: Vec::new(),
            most: (RANK_FRAMES / ranks as usize).clamp(8, 240),
            stride: ranks.into(),
        }
    }

    pub fn add(&mut self, snapshot: Snapshot, simulation: &Simulation) {
        if self.frames.len() >= self.most {
            self.frames = self.frames.drain(..).step_by(2).collect();
            self.stride *= 2;
        }
        self.frames.push((snapshot, simulation.link_use()));
    }

    /// Gives each frame its links' loads and its spans.
    pub fn finish(
        self,
        simulation: &Simulation,
        workload: &Workload,
        activities: &[StreamActivity],
        quirks: &[Quirk],
    ) -> Vec<Snapshot> {
        let per_rank =
            (RANK_FRAMES / self.frames.len().max(1) / workload.ranks as usize).clamp(2, 100);
        let mut frames = Vec::new();
        let mut activities = activities;
        let mut since = 0.0;
        let mut busy_before = Vec::new();
        let mut links = Vec::new();
        for (mut frame, busy) in self.frames {
            let now = frame.time_us / 1e6;
            busy_before.resize(busy.len(), 0.0);
            // Frames of one instant show the same loads.
            if now > since || frames.is_empty() {
                let loads = busy
                    .iter()
                    .zip(&busy_before)
                    .map(|(busy, before)| (busy - before) / (now - since).max(1e-9));
                links = shown_links(
                    simulation,
                    now,
                    loads.zip(&busy).map(|(load, busy)| (load, *busy > 0.0)),
                );
                since = now;
                busy_before = busy;
            }
            let quirk = if frame.links.is_empty() { quirks.first() } else { None };
            let broken = quirk.map(|quirk| LinkState {
                name: format!("every GPU to its peers ({quirk})").into(),
                condition: Condition::Failed,
                ..LinkState::default()
            });
            frame.links.truncate(MAX_LINKS);
            frame.links.extend(broken.into_iter().chain(links.iter().cloned()));
            let ended;
            (ended, activities) = activities
                .split_at(activities.partition_point(|each| each.end * 1e6 <= frame.time_us));
            frame.spans = latest_spans(workload, ended, per_rank);
            frames.push(frame);
        }
        frames
    }
}

/// `loads` has each link's, and whether it has ever been used.
fn shown_links(
    simulation: &Simulation,
    now: Time,
    loads: impl Iterator<Item = (f64, bool)>,
) -> Vec<LinkState> {
    let network = simulation.network();
    let outages = simulation.outages();
    let down = outages
        .iter()
        .filter(|outage| (outage.start..outage.end).contains(&now))
        .flat_map(|outage| &outage.links);
    let slow = network.slowed.iter().map(|&link| (link, Condition::Slow));
    let faulty: BTreeMap<_, _> = slow.chain(down.map(|&link| (link, Condition::Failed))).collect();
    let judged = (0..).zip(loads).filter_map(|(link, (load, is_used))| {
        let condition = faulty.get(&link).copied();
        (is_used || condition.is_some()).then_some((
            link,
            condition.unwrap_or_default(),
            load.clamp(0.0, 1.0) as f32,
        ))
    });
    let mut kept: Vec<_> = judged.collect();
    kept.sort_by(|a, b| b.1.cmp(&a.1).then(b.2.total_cmp(&a.2)));
    kept.truncate(MAX_LINKS);
    kept.sort_by_key(|each| each.0);
    let describe = |(link, condition, load)| {
        let (node, name) = network.link_place(link);
        LinkState {
            node,
            name: name.into(),
            rate_gbs: (network.rate(link) / 1e9) as f32,
            load,
            condition,
        }
    };
    kept.into_iter().map(describe).collect()
}

fn latest_spans(workload: &Workload, ended: &[StreamActivity], per_rank: usize) -> Vec<Span> {
    let mut counts = HashMap::<u32, usize>::new();
    let mut names = HashMap::<&str, Arc<str>>::new();
    let span = |activity: &StreamActivity| {
        let rank = (activity.stream / workload.streams.len()) as u32;
        let count = counts.entry(rank).and_modify(|count| *count += 1).or_default();
        let name = activity
            .tag
            .and_then(|tag| workload.site_of(tag))
            .map_or("compute", |site| site.calls[0].name());
        let name = (*count < per_rank)
            .then(|| names.entry(name).or_insert_with(|| name.into()).clone())?;
        Some(Span { rank, name, start_us: activity.start * 1e6, end_us: activity.end * 1e6 })
    };
    let mut spans: Vec<_> = ended.iter().rev().filter_map(span).collect();
    spans.reverse();
    spans
}

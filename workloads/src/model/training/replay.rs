//! Replays a training job with one rank for each place of its pipeline, given the time of each call.

use std::collections::{BTreeMap, VecDeque};

use ringwright_types::Rank;
use ringwright_types::operation::Collective;

use super::Training;
use super::stage::MAIN;
use crate::{Action, CallSite, Members, Step, Workload};

/// The passes of a loop beyond this many are taken to be like the last.
const MOST_PASSES: u64 = 256;

/// Where the time goes, in seconds. The parts are means over the places, and add up to the total.
#[derive(Clone, Debug, Default)]
pub struct Breakdown {
    pub total: f64,
    pub compute: f64,
    /// Waiting for other places of the pipeline.
    pub bubble: f64,
    /// Waiting for calls, by the name of their group.
    pub calls: BTreeMap<String, f64>,
}

#[derive(Clone)]
struct Place {
    rank: Rank,
    /// When each stream's work so far ends.
    streams: Vec<f64>,
    /// The same for each group, whose calls run in order.
    groups: Vec<f64>,
    /// The site of each stream's last call.
    last_calls: Vec<Option<usize>>,
    compute: f64,
    /// For how long the main stream has waited for each site's calls.
    waits: Vec<f64>,
    /// When it began the transfer in which it is.
    transferring_since: Option<f64>,
}

/// Where a place is in its steps: each open list with its next step and its passes to come.
type Cursor<'a> = Vec<(&'a [Step], usize, u64)>;

struct Replay<'a> {
    times: &'a [f64],
    places: Vec<Place>,
    /// By group, sender, receiver and whether it is a send: when the unanswered transfers began.
    posted: BTreeMap<(u32, usize, usize, bool), VecDeque<f64>>,
}

fn is_transfer(site: &CallSite) -> bool {
    site.calls[0].collective() == Collective::SendRecv
}

impl Place {
    fn clocks(&mut self) -> impl Iterator<Item = &mut f64> {
        let lists = self.streams.iter_mut().chain(&mut self.groups).chain(&mut self.waits);
        lists.chain([&mut self.compute])
    }

    /// The stream waits until `end`, at the most for `own` of that because of the site itself.
    fn wait(&mut self, stream: usize, end: f64, site: Option<usize>, own: f64) {
        let waited = (end - self.streams[stream]).max(0.0);
        self.streams[stream] += waited;
        match site {
            Some(site) if stream == MAIN => self.waits[site] += waited.min(own),
            _ => {}
        }
    }
}

impl Replay<'_> {
    /// When the peers let a transfer start, or `None` if they have not got that far.
    fn meet(&mut self, number: usize, site: &CallSite, start: f64) -> Option<f64> {
        let key = |action: Action, is_own: bool| match action {
            Action::Send { to } => (site.group.number, number, to as usize, is_own),
            Action::Recv { from } => (site.group.number, from as usize, number, !is_own),
            Action::Collective(_) => (site.group.number, number, number, true),
        };
        // On a stream of its own, a receive is always ready, so its send need not wait here.
        let is_blocking = site.stream == MAIN;
        let is_send = |action: &Action| matches!(action, Action::Send { .. });
        let actions = || site.calls.iter().map(|call| call.action);
        if self.places[number].transferring_since.replace(start).is_none() {
            for action in actions().filter(|action| is_blocking || is_send(action)) {
                self.posted.entry(key(action, true)).or_default().push_back(start);
            }
        }
        let awaited = || actions().filter(|action| is_blocking || !is_send(action));
        let mut latest = start;
        for action in awaited() {
            latest = latest.max(*self.posted.get(&key(action, false))?.front()?);
        }
        for action in awaited() {
            self.posted.get_mut(&key(action, false))?.pop_front();
        }
        self.places[number].transferring_since = None;
        Some(latest)
    }

    /// `None` if it must wait for another place.
    fn call(&mut self, number: usize, site: &CallSite) -> Option<()> {
        let group = site.group.number as usize;
        let time = self.times[site.number];
        let place = &self.places[number];
        let mut start = place.streams[site.stream];
        let mut own = f64::MAX;
        if is_transfer(site) {
            start = self.meet(number, site, start)?;
            own = time;
        } else {
            start = start.max(place.groups[group]);
        }
        let place = &mut self.places[number];
        place.wait(site.stream, start + time, Some(site.number), own);
        place.groups[group] = start + time;
        place.last_calls[site.stream] = Some(site.number);
        Some(())
    }

    /// Takes a place as far as it gets without the others. Returns whether it has moved.
    fn advance<'s>(&mut self, number: usize, cursor: &mut Cursor<'s>, whole: &Workload) -> bool {
        let was_transferring = self.places[number].transferring_since.is_some();
        let mut has_moved = false;
        while let Some((steps, next, passes)) = cursor.last_mut() {
            let list: &'s [Step] = steps;
            let Some(step) = list.get(*next) else {
                *next = 0;
                *passes -= 1;
                if *passes == 0 {
                    cursor.pop();
                }
                continue;
            };
            if matches!(step, Step::Call(site) if self.call(number, site).is_none()) {
                return has_moved || !was_transferring;
            }
            *next += 1;
            has_moved = true;
            let place = &mut self.places[number];
            match step {
                Step::Compute { time, stream } => {
                    place.streams[*stream] += time.as_secs_f64();
                    place.compute += if *stream == MAIN { time.as_secs_f64() } else { 0.0 };
                }
                Step::Wait { stream, earlier } => {
                    let site = place.last_calls[*earlier];
                    let transfer = site.filter(|&site| is_transfer(&whole.sites[site]));
                    let own = transfer.map_or(f64::MAX, |site| self.times[site]);
                    place.wait(*stream, place.streams[*earlier], site, own);
                }
                Step::Sync => {
                    let end = place.streams.iter().copied().fold(0.0, f64::max);
                    place.streams.fill(end);
                }
                Step::Repeat { times: times @ 1.., steps } if !steps.is_empty() => {
                    cursor.push((steps, 0, *times));
                }
                Step::Only { ranks, steps } if ranks.binary_search(&place.rank).is_ok() => {
                    cursor.push((steps, 0, 1));
                }
                _ => {}
            }
        }
        has_moved
    }

    fn run(&mut self, steps: &[Step], whole: &Workload) {
        let is_loop = |step: &Step| matches!(step, Step::Repeat { .. });
        for run in steps.chunk_by(|a, b| !is_loop(a) && !is_loop(b)) {
            if let [Step::Repeat { times, steps }] = run {
                self.repeat(*times, steps, whole);
                continue;
            }
            let mut cursors = vec![vec![(run, 0, 1)]; self.places.len()];
            let mut has_moved = true;
            while std::mem::take(&mut has_moved) {
                for (number, cursor) in cursors.iter_mut().enumerate() {
                    has_moved |= self.advance(number, cursor, whole);
                }
            }
            debug_assert!(cursors.iter().all(Vec::is_empty), "a schedule waits for itself");
        }
    }

    /// A loop that all places run.
    fn repeat(&mut self, times: u64, steps: &[Step], whole: &Workload) {
        // Whole steps of a pipeline are long, and alike from the second on.
        let most = if self.places.len() > 1 || steps.len() > 32 { 4 } else { MOST_PASSES };
        for _ in 1..times.min(most) {
            self.run(steps, whole);
        }
        if times == 0 {
            return;
        }
        let mut before = if times > most { self.places.clone() } else { Vec::new() };
        self.run(steps, whole);
        for (place, before) in self.places.iter_mut().zip(&mut before) {
            for (now, before) in place.clocks().zip(before.clocks()) {
                *now += (*now - *before) * (times - most) as f64;
            }
        }
    }
}

impl Training {
    /// `times` has the seconds of each site's calls.
    pub fn replay(&self, whole: &Workload, times: &[f64]) -> Breakdown {
        let groups = whole.sites.iter().map(|site| site.group.number as usize + 1).max();
        let place = |place: u64| Place {
            rank: (place * self.layout.width()) as Rank,
            streams: vec![0.0; whole.streams.len()],
            groups: vec![0.0; groups.unwrap_or(0)],
            last_calls: vec![None; whole.streams.len()],
            compute: 0.0,
            waits: vec![0.0; whole.sites.len()],
            transferring_since: None,
        };
        let places = (0..self.layout.pp).map(place).collect();
        let mut replay = Replay { times, places, posted: BTreeMap::new() };
        replay.run(&whole.steps, whole);
        let places = replay.places;
        let mean =
            |of: &dyn Fn(&Place) -> f64| places.iter().map(of).sum::<f64>() / places.len() as f64;
        let mut calls = BTreeMap::<String, f64>::new();
        for site in &whole.sites {
            let name = if is_transfer(site) { "pp" } else { &site.group.name };
            *calls.entry(name.into()).or_default() += mean(&|place| place.waits[site.number]);
        }
        let total = places.iter().flat_map(|place| &place.streams).copied().fold(0.0, f64::max);
        let compute = mean(&|place| place.compute);
        let bubble = (total - compute - calls.values().sum::<f64>()).max(0.0);
        Breakdown { total, compute, bubble, calls }
    }

    /// The seconds of each site's calls, from the rates of the links alone.
    pub fn estimated_times(&self, whole: &Workload) -> Vec<f64> {
        let of_site = |site: &CallSite| {
            let Members::Regular { size, stride } = site.group.members else { return 0.0 };
            let call = site.calls[0];
            self.links.seconds(call.collective(), call.size, size.into(), stride.into())
        };
        whole.sites.iter().map(|site| of_site(site)).collect()
    }
}

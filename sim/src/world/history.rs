//! What a simulation remembers for its report.

use rustc_hash::FxHashMap;

use crate::Time;
use crate::network::LinkId;

#[derive(Default)]
pub struct History {
    /// By the low half of the launches' tags, which says where in the workload they come from.
    pub usage: FxHashMap<u32, Usage>,
    pub activities: Vec<StreamActivity>,
    /// When a GPU's used bytes changed, and to what.
    pub memory: Vec<(Time, u32, u64)>,
}

/// A launch, or without a tag a computation.
#[derive(Clone, Copy, Debug)]
pub struct StreamActivity {
    /// Streams are numbered in order of creation.
    pub stream: usize,
    pub tag: Option<u64>,
    pub start: Time,
    pub end: Time,
}

#[derive(Default)]
pub struct Usage {
    /// Seconds for which the ranks' average channels moved bytes, added up.
    pub channel_time: Time,
    /// The seconds for which its calls have had each link.
    own: FxHashMap<LinkId, Time>,
    /// Those for which other calls have had it in the middle of these.
    rivals: FxHashMap<LinkId, Time>,
    /// The last of its calls to use each link, and what the link had carried in all by then.
    last: FxHashMap<LinkId, (u64, Time)>,
    /// How many of its calls have been started.
    pub(super) calls: u64,
    /// By stream, the seconds for which ranks have waited for that one to start a call, added up.
    waits: FxHashMap<usize, Time>,
}

/// The link that calls have needed longest.
pub struct BusiestLink {
    pub link: LinkId,
    pub seconds: Time,
    /// The part of those for which it carried other calls' bytes.
    pub rivals: Time,
}

impl History {
    pub(super) fn usage_of(&mut self, tag: u64) -> &mut Usage {
        self.usage.entry(tag as u32).or_default()
    }
}

impl Usage {
    pub(super) fn add(&mut self, channel_time: Time, loads: impl Iterator<Item = (LinkId, Time)>) {
        self.channel_time += channel_time;
        self.own.reserve(loads.size_hint().0.saturating_sub(self.own.len()));
        for (link, seconds) in loads {
            *self.own.entry(link).or_default() += seconds;
        }
    }

    pub(super) fn add_rivals(&mut self, link: LinkId, seconds: Time) {
        *self.rivals.entry(link).or_default() += seconds;
    }

    /// Takes in one step's use of a link, which had carried bytes for `total` seconds before it.
    pub(super) fn add_step(&mut self, link: LinkId, seconds: Time, total: Time) {
        *self.own.entry(link).or_default() += seconds;
        if let Some((call, before)) = self.last.insert(link, (self.calls, total + seconds))
            && call == self.calls
            && total > before
        {
            self.add_rivals(link, total - before);
        }
    }

    pub(super) fn add_wait(&mut self, late_stream: usize, seconds: Time) {
        *self.waits.entry(late_stream).or_default() += seconds;
    }

    /// The stream that was waited for longest, and the seconds of all waits.
    pub fn latest(&self) -> Option<(usize, Time)> {
        let latest = self.waits.iter().max_by(|a, b| a.1.total_cmp(b.1).then(b.0.cmp(a.0)))?;
        Some((*latest.0, self.waits.values().sum()))
    }

    /// The first of the links that were busy longest.
    pub fn busiest(&self) -> Option<BusiestLink> {
        let busy = |(&link, own): (&LinkId, &Time)| {
            let rivals = self.rivals.get(&link).copied().unwrap_or(0.0);
            BusiestLink { link, seconds: own + rivals, rivals }
        };
        let most = self.own.iter().map(|each| busy(each).seconds).reduce(f64::max)?;
        let equals = self.own.iter().map(busy).filter(|each| each.seconds >= most * (1.0 - 1e-6));
        equals.min_by_key(|each| each.link)
    }
}

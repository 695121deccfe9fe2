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
    links: FxHashMap<LinkId, Time>,
}

impl History {
    pub(super) fn usage_of(&mut self, tag: u64) -> &mut Usage {
        self.usage.entry(tag as u32).or_default()
    }
}

impl Usage {
    pub(super) fn add(&mut self, channel_time: Time, loads: impl Iterator<Item = (LinkId, Time)>) {
        self.channel_time += channel_time;
        for (link, seconds) in loads {
            *self.links.entry(link).or_default() += seconds;
        }
    }

    /// The first of the links that were busy longest, and for how long.
    pub fn busiest(&self) -> Option<(LinkId, Time)> {
        let most = self.links.values().copied().reduce(f64::max)?;
        let equals = self.links.iter().filter(|(_, seconds)| **seconds >= most * (1.0 - 1e-6));
        equals.map(|(&link, _)| (link, most)).min_by_key(|busy| busy.0)
    }
}

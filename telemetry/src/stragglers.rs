//! Who makes the others wait.
//!
//! A rank that comes late to a call finds the others there, and so spends the least time in it. Its
//! victims may come late to other groups, but they have waited first, so times are added up over all groups.

use std::collections::BTreeMap;

use ringwright_types::Rank;

use crate::snapshot::{Snapshot, Straggler};

/// The time over which a live rank measures how busy its calls keep it.
pub const WINDOW_US: f64 = 3e6;
/// A live job's times are noisy, so a smaller share of delay is not reported.
const LEAST_LIVE_SHARE: f64 = 0.08;
const MOST_LISTED: usize = 64;

/// Takes the time that ranks with the same calls have spent in them within `span_us`. The worst come first.
pub fn find(times_us: &[(Rank, f64)], span_us: f64, least_share: f64) -> Vec<Straggler> {
    let mut sorted = times_us.to_vec();
    sorted.sort_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0)));
    let Some(&(_, typical)) = sorted.get(sorted.len() / 2) else { return Vec::new() };
    let straggler = |(rank, time): (Rank, f64)| {
        let delay_us = typical - time;
        Straggler { rank, delay_us, share: delay_us / span_us }
    };
    let all = sorted.into_iter().map(straggler);
    all.take_while(|each| each.share >= least_share).take(MOST_LISTED).collect()
}

impl Snapshot {
    /// From the call queues. A job that is stuck has none.
    pub fn find_stragglers(&mut self) {
        let mut times = BTreeMap::<Rank, f64>::new();
        for member in self.groups.iter().flat_map(|group| &group.members) {
            if let Some(share) = member.queue.as_ref().and_then(|queue| queue.busy_share) {
                *times.entry(member.rank).or_default() += share * WINDOW_US;
            }
        }
        if self.diagnosis.is_none() {
            self.stragglers = find(&Vec::from_iter(times), WINDOW_US, LEAST_LIVE_SHARE);
        }
    }
}

impl std::fmt::Display for Straggler {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let delay = ringwright_types::units::microseconds(self.delay_us);
        let percent = 100.0 * self.share;
        write!(
            f,
            "rank {} makes the others wait for {percent:.0}% of the time ({delay})",
            self.rank
        )
    }
}

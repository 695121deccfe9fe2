//! The times of a server's calls at any size, from those that were simulated.

use std::collections::BTreeMap;

use ringwright_types::Rank;
use ringwright_types::operation::Collective;

use super::pass::{Calls, Link};
use super::{Inference, Pool};
use crate::CallSite;

/// By a pool's first rank, the kind of link and the collective: the seconds for each size.
#[derive(Clone, Debug, Default)]
pub struct CallTimes(BTreeMap<(Rank, Link, Collective), BTreeMap<u64, f64>>);

impl CallTimes {
    pub fn add(&mut self, server: &Inference, site: &CallSite, seconds: f64) {
        let call = site.calls[0];
        let pools = server.prefill.iter().chain([&server.decode]);
        let first_ranks = pools.map(|pool| pool.first_rank);
        let members = Vec::from_iter(first_ranks.filter(|&rank| site.group.place(rank).is_some()));
        let link = match call.collective() {
            _ if members.len() > 1 => Link::BetweenPools,
            Collective::SendRecv => Link::Pipeline,
            _ => Link::Tensor,
        };
        for rank in members {
            self.0.entry((rank, link, call.collective())).or_default().insert(call.size, seconds);
        }
    }

    /// Between two sizes the time is interpolated, and beyond the largest it grows in proportion.
    pub(super) fn seconds(&self, pool: &Pool, calls: &Calls) -> f64 {
        let Some(known) = self.0.get(&(pool.first_rank, calls.link, calls.collective)) else {
            return 0.0;
        };
        let bytes = calls.bytes;
        let each = match (known.range(..bytes).next_back(), known.range(bytes..).next()) {
            (Some((&below, &low)), Some((&above, &high))) => {
                low + (high - low) * (bytes - below) as f64 / (above - below) as f64
            }
            (Some((&below, &low)), None) => low * bytes as f64 / below as f64,
            (None, above) => above.map_or(0.0, |(_, &high)| high),
        };
        each * calls.count as f64
    }
}

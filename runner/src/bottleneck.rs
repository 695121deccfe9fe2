//! What limits a collective's speed.

use std::fmt;

use ringwright_sim::network::{LinkId, SimNetwork};
use ringwright_types::Rank;
use serde::Serialize;

/// A resource that is busy for at least this share of a transfer's time is its limit.
const SATURATED: f64 = 0.6;
/// A rank that others wait for during at least this share of a call's time is its limit.
const MOSTLY_WAITING: f64 = 0.5;
/// A link is shared if other calls have at least this share of its busy time.
const SHARED: f64 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Link,
    /// The library runs too few channels to fill the links.
    Channels,
    /// Steps and launches.
    Latency,
    /// The other ranks wait for one to start the call.
    LateRank,
}

#[derive(Clone, Debug, Serialize)]
pub struct Bottleneck {
    pub limit: Limit,
    /// The busiest link, and the share of the transfer's time for which it is busy.
    pub link: String,
    pub utilisation: f64,
    #[serde(skip)]
    pub is_between_switches: bool,
    /// Whether calls that run at the same time take a good part of that link.
    pub shared: bool,
    /// The late rank, if that is the limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<Rank>,
    /// The share of the call's time that ranks spend waiting for the last to start it.
    pub waiting: f64,
}

/// Shares of a call's time.
pub(crate) struct Shares {
    pub link: f64,
    /// The part of `link` that other calls take.
    pub rivals: f64,
    pub channels: f64,
    pub waiting: f64,
}

impl Bottleneck {
    pub(crate) fn new(
        network: &SimNetwork,
        link: LinkId,
        latest: Option<Rank>,
        shares: Shares,
    ) -> Self {
        let waiting = shares.waiting.min(1.0);
        let transfer = (1.0 - waiting).max(f64::EPSILON);
        let limit = match shares.link.max(shares.channels) / transfer {
            _ if waiting >= MOSTLY_WAITING => Limit::LateRank,
            ..SATURATED => Limit::Latency,
            _ if shares.link >= 0.8 * shares.channels => Limit::Link,
            _ => Limit::Channels,
        };
        Self {
            limit,
            link: network.link_name(link),
            is_between_switches: network.link_place(link).0.is_none(),
            utilisation: (shares.link / transfer).min(1.0),
            shared: shares.rivals > SHARED * shares.link,
            rank: latest.filter(|_| limit == Limit::LateRank),
            waiting,
        }
    }
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let link = &self.link;
        let percent = (100.0 * self.utilisation).round();
        match self.limit {
            Limit::Link if self.shared => {
                write!(f, "{link} ({percent}% busy, shared with other calls)")
            }
            Limit::Link => write!(f, "{link} ({percent}% busy)"),
            Limit::Channels => write!(f, "its channels (links at most {percent}% busy)"),
            Limit::Latency => write!(f, "latency dominates (links at most {percent}% busy)"),
            Limit::LateRank => {
                let rank = self.rank.unwrap_or_default();
                write!(f, "waiting for rank {rank} ({:.0}% of the time)", 100.0 * self.waiting)
            }
        }
    }
}

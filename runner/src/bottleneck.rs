//! What limits a collective's speed.

use std::fmt;

use serde::Serialize;

/// A resource that is busy for at least this share of a call's time is its limit.
const SATURATED: f64 = 0.6;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Link,
    /// The library runs too few channels to fill the links.
    Channels,
    /// Steps, launches and waiting for other ranks.
    Latency,
}

#[derive(Clone, Debug, Serialize)]
pub struct Bottleneck {
    pub limit: Limit,
    /// The busiest link, and the share of the time for which it is busy.
    pub link: String,
    pub utilisation: f64,
}

impl Bottleneck {
    /// The arguments are shares of the call's time.
    pub fn new(link: String, utilisation: f64, channel_share: f64) -> Self {
        let limit = match utilisation.max(channel_share) {
            ..SATURATED => Limit::Latency,
            _ if utilisation >= 0.8 * channel_share => Limit::Link,
            _ => Limit::Channels,
        };
        Self { limit, link, utilisation: utilisation.min(1.0) }
    }
}

impl fmt::Display for Bottleneck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let link = &self.link;
        let percent = (100.0 * self.utilisation).round();
        match self.limit {
            Limit::Link => write!(f, "{link} ({percent}% busy)"),
            Limit::Channels => write!(f, "its channels (links at most {percent}% busy)"),
            Limit::Latency => write!(f, "latency dominates (links at most {percent}% busy)"),
        }
    }
}

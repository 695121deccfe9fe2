//! Ranks and calls in words.

use ringwright_types::Rank;
use ringwright_types::units::Bytes;

use crate::snapshot::CallInfo;

pub const SAME_CALLS: &str = "Make every rank of a group issue the same calls in the same order.";
const MOST_LISTED: usize = 8;

/// Such as "rank 3" or "ranks 3, 5 and 8".
pub fn list_ranks(ranks: &[Rank]) -> String {
    let joined = |ranks: &[Rank]| Vec::from_iter(ranks.iter().map(Rank::to_string)).join(", ");
    match ranks {
        [] => "no rank".into(),
        [only] => format!("rank {only}"),
        [first @ .., last] if ranks.len() <= MOST_LISTED => {
            format!("ranks {} and {last}", joined(first))
        }
        _ => format!(
            "ranks {} and {} more",
            joined(&ranks[..MOST_LISTED]),
            ranks.len() - MOST_LISTED
        ),
    }
}

/// The ranks, followed by the form of a verb that agrees with them.
pub fn subject(ranks: &[Rank], [singular, plural]: [&str; 2]) -> String {
    format!("{} {}", list_ranks(ranks), if ranks.len() == 1 { singular } else { plural })
}

pub fn have(ranks: &[Rank]) -> String {
    subject(ranks, ["has", "have"])
}

/// Without a call, the group is being made.
pub fn activity(group: &str, call: Option<&CallInfo>) -> String {
    let Some(CallInfo { name, bytes, place, arguments, .. }) = call else {
        return format!("the creation of group `{group}`");
    };
    let size = match bytes {
        _ if !arguments.is_empty() => format!(" of {arguments}"),
        0 => String::new(),
        _ => format!(" of {}", Bytes(*bytes)),
    };
    let place = if place.is_empty() { String::new() } else { format!(" ({place})") };
    format!("{name}{size} on `{group}`{place}")
}

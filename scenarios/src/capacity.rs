//! Refusing a workload that this machine cannot hold, before anything is allocated.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ringwright_engine::hal::Device;
use ringwright_runtime::internal::Host;
use ringwright_types::Rank;
use ringwright_types::units::{Bytes, MIB};

use crate::player::bytes_needed;
use crate::scenario::{BenchStep, Step, Workload};
use crate::{BadInput, scenario};

pub(crate) fn host_memory() -> u64 {
    Host::default().allocator().memory_info().map_or(u64::MAX, |memory| memory.free)
}

/// The most that `steps` have allocated at once, given what they start with.
fn peak_allocated(
    steps: &[Step],
    rank: Rank,
    sizes: &mut HashMap<Arc<str>, u64>,
    held: &mut u64,
) -> u64 {
    let mut peak = *held;
    for step in steps {
        match step {
            Step::Alloc { name, bytes, .. } => {
                sizes.insert(name.clone(), *bytes);
                *held = held.saturating_add(*bytes);
            }
            Step::Free(name) => *held = held.saturating_sub(sizes.get(name).copied().unwrap_or(0)),
            Step::Only { ranks, steps } if ranks.contains(&rank) => {
                peak = peak.max(peak_allocated(steps, rank, sizes, held))
            }
            Step::Repeat { times: times @ 1.., steps } => {
                let before = *held;
                let first_peak = peak_allocated(steps, rank, sizes, held);
                let later_growth = held.saturating_sub(before).saturating_mul(times - 1);
                (peak, *held) = (
                    peak.max(first_peak.saturating_add(later_growth)),
                    held.saturating_add(later_growth),
                );
            }
            _ => {}
        }
        peak = peak.max(*held);
    }
    peak
}

/// Refuses a workload whose test buffers, and `alloc`s if they are real, exceed some device's room.
/// `rooms` has each device's name, free bytes and ranks.
pub(crate) fn refuse_if_too_large(
    workload: &Workload,
    rooms: &[(String, u64, Vec<Rank>)],
    allocates: bool,
) -> Result<(), BadInput> {
    /// A generous allowance for a device's pool and arenas.
    const LIBRARY: u64 = 128 * MIB;
    let mut needs = vec![LIBRARY; rooms.len()];
    let seats =
        rooms.iter().enumerate().flat_map(|(at, room)| room.2.iter().map(move |&rank| (at, rank)));
    for (room, rank) in seats {
        let (mut kept, mut largest_passing, mut seen) = (0u64, 0, HashSet::new());
        let bytes = |site: &scenario::Site| {
            site.group.place(rank).map_or(0, |place| bytes_needed(site, place))
        };
        scenario::visit(&workload.steps, rank, &mut |step| match step {
            Step::Bench(BenchStep::Prepare(site)) => {
                seen.insert(site.buffer_key());
                largest_passing = largest_passing.max(bytes(site));
            }
            Step::Call(site) if seen.insert(site.buffer_key()) => {
                kept = kept.saturating_add(bytes(site))
            }
            _ => {}
        });
        let allocated = if allocates {
            peak_allocated(&workload.steps, rank, &mut HashMap::new(), &mut 0)
        } else {
            0
        };
        let need = &mut needs[room];
        *need = [kept, largest_passing, allocated].into_iter().fold(*need, u64::saturating_add);
    }
    match needs.iter().zip(rooms).find(|(need, (_, free, _))| *need > free) {
        Some((&need, (name, free, _))) => Err(BadInput(format!(
            "the ranks on {name} need {} for their allocations and test buffers, and {} is free",
            Bytes(need),
            Bytes(*free)
        ))),
        None => Ok(()),
    }
}

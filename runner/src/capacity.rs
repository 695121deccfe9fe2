//! Refusing a workload that this machine cannot hold, before anything is allocated.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ringwright_text::BadInput;
use ringwright_types::Rank;
use ringwright_types::units::{Bytes, MIB};
use ringwright_workloads::{BenchStep, CallSite, Step, Workload, visit};

use crate::rank::bytes_needed;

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
                peak = peak.max(first_peak.saturating_add(later_growth));
                *held = held.saturating_add(later_growth);
            }
            _ => {}
        }
        peak = peak.max(*held);
    }
    peak
}

/// A device's free memory, and the ranks that share it.
pub struct Room {
    pub name: String,
    pub free_bytes: u64,
    pub ranks: Vec<Rank>,
}

/// The bytes of a rank's test buffers. A benchmark frees each size's before it makes the next.
fn test_buffer_bytes(workload: &Workload, rank: Rank) -> u64 {
    let mut kept = 0u64;
    let mut largest_transient = 0;
    let mut seen = HashSet::new();
    let bytes =
        |site: &CallSite| site.group.place(rank).map_or(0, |place| bytes_needed(site, place));
    visit(&workload.steps, rank, &mut |step| match step {
        Step::Bench(BenchStep::Prepare(site)) => {
            seen.insert(site.buffer_key());
            largest_transient = largest_transient.max(bytes(site));
        }
        Step::Call(site) if seen.insert(site.buffer_key()) => {
            kept = kept.saturating_add(bytes(site));
        }
        _ => {}
    });
    kept.saturating_add(largest_transient)
}

/// Refuses a workload whose test buffers, and `alloc`s if they are real, exceed the room.
pub fn refuse_if_too_large(
    workload: &Workload,
    room: &Room,
    allocates: bool,
) -> Result<(), BadInput> {
    /// A generous allowance for a device's scratch pool and comm buffers.
    const LIBRARY_BYTES: u64 = 128 * MIB;
    let mut needed = LIBRARY_BYTES;
    for &rank in &room.ranks {
        needed = needed.saturating_add(test_buffer_bytes(workload, rank));
        if allocates {
            let peak = peak_allocated(&workload.steps, rank, &mut HashMap::new(), &mut 0);
            needed = needed.saturating_add(peak);
        }
    }
    if needed <= room.free_bytes {
        return Ok(());
    }
    Err(BadInput(format!(
        "the ranks on {} need {} for their allocations and test buffers, and {} is free",
        room.name,
        Bytes(needed),
        Bytes(room.free_bytes)
    )))
}

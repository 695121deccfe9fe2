//! Stops a simulation with an error before it takes more memory than this process may have.

use std::time::{Duration, Instant};

use ringwright_os::memory::available_bytes;
use ringwright_text::BadInput;
use ringwright_types::units::{Bytes, KIB, MIB};
use ringwright_workloads::Workload;

use crate::rank::SiteRecord;

/// What `cargo bench --bench scale` takes for a rank with one communicator.
const RANK_BYTES: u64 = 7 * KIB;
/// A rank's record of a call, its copy in the result, and its counters.
const SITE_BYTES: u64 = 2 * size_of::<SiteRecord>() as u64 + 16;
/// Asking the system costs more than a smaller simulation does.
const ALWAYS_FITS: u64 = MIB;
const INTERVAL: Duration = Duration::from_millis(20);
/// Tables double when they grow, so this share of what a run has taken must stay free.
const RESERVE: f64 = 0.4;

pub struct Footprint {
    available_at_start: Option<u64>,
    checked: Instant,
}

fn refusal(need: &str, available: u64) -> BadInput {
    BadInput(format!(
        "this simulation needs {need} memory, and the process can have {}; use fewer ranks, groups \
         or different calls, or `--fidelity flow`",
        Bytes(available)
    ))
}

impl Footprint {
    /// Refuses a workload whose ranks alone do not fit.
    pub fn new(workload: &Workload) -> Result<Self, BadInput> {
        let of_a_rank = RANK_BYTES + SITE_BYTES * workload.sites.len() as u64;
        let needed = of_a_rank.saturating_mul(workload.ranks.into());
        let available_at_start = (needed > ALWAYS_FITS).then(available_bytes);
        match available_at_start {
            Some(available) if needed > available => {
                Err(refusal(&format!("at least {} of", Bytes(needed)), available))
            }
            _ => Ok(Self { available_at_start, checked: Instant::now() }),
        }
    }

    pub fn check(&mut self) -> Result<(), BadInput> {
        if self.checked.elapsed() < INTERVAL {
            return Ok(());
        }
        self.checked = Instant::now();
        let left = available_bytes();
        let at_start = *self.available_at_start.get_or_insert(left);
        if (left as f64) < RESERVE * at_start.saturating_sub(left) as f64 {
            return Err(refusal("more", at_start));
        }
        Ok(())
    }
}

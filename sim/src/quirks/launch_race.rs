//! NCCL 2.26's status call, which also reaps the launch (pytorch/pytorch 153960).
//!
//! In non-blocking mode a background thread makes each launch from one reused record. A poller that
//! finds the launch done clears the record, with no lock. A watchdog that is held up between its
//! check and its clearing can erase the next launch. The race is in the source; that this is the
//! interleaving which users hit is not established, and the times below are assumptions.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use ringwright_types::Address;
use rustc_hash::FxHashMap;

use super::{Defect, Launching, Symptom};
use crate::Time;

/// From a call until its thread has read the record, and then until the launch is done.
const THREAD_START: Time = 15e-6;
const LAUNCH: Time = 5e-6;
/// The longest that the caller then takes to reap it.
const CALLER_GAP: Time = 10e-6;
/// The host's time for one call in non-blocking mode.
pub const CALL_TIME: Time = THREAD_START + LAUNCH + CALLER_GAP;
const MEAN_POLL_INTERVAL: Time = 1e-3;
/// How often the watchdog loses its processor within the call, and for how long on average.
const PREEMPTION: (f64, Time) = (0.05, 50e-6);

#[derive(Default)]
struct Watchdog {
    next_poll: Time,
    /// When it clears the record, having found a launch done.
    clears_at: Option<Time>,
}

pub struct LaunchRace {
    rng: Pcg64Mcg,
    by_comm_buffer: FxHashMap<Address, Watchdog>,
}

impl LaunchRace {
    pub fn new(seed: u64) -> Self {
        Self { rng: Pcg64Mcg::seed_from_u64(!seed), by_comm_buffer: FxHashMap::default() }
    }
}

impl Defect for LaunchRace {
    fn on_launch(&mut self, &Launching { launch, now, .. }: &Launching) -> Option<Symptom> {
        let comm_buffer = launch.dev_comm.peers.get(launch.dev_comm.rank as usize)?.comm_buffer;
        let rng = &mut self.rng;
        let watchdog = self.by_comm_buffer.entry(comm_buffer).or_default();
        if watchdog.clears_at.is_some_and(|at| (now..now + THREAD_START).contains(&at)) {
            return Some(Symptom {
                cause:
                    "the watchdog's status call, held up while it reaped one launch, erased the \
                        next, so the rank never launches this call"
                        .into(),
                remedies: &[
                    "Use blocking communicators (TORCH_NCCL_USE_COMM_NONBLOCKING=0).",
                    "Let only one thread at a time call ncclCommGetAsyncError.",
                ],
            });
        }
        let done = now + THREAD_START + LAUNCH;
        let reaped = done + rng.random_range(0.0..CALLER_GAP);
        let exponential =
            |rng: &mut Pcg64Mcg, mean: Time| -mean * rng.random_range(f64::EPSILON..1.0).ln();
        if watchdog.next_poll < done {
            watchdog.next_poll = done + exponential(rng, MEAN_POLL_INTERVAL);
        }
        if watchdog.next_poll < reaped && rng.random_bool(PREEMPTION.0) {
            watchdog.clears_at = Some(watchdog.next_poll + exponential(rng, PREEMPTION.1));
        }
        None
    }
}

//! Waiting that is quick when the wait is short and cheap when it is long.

use std::time::{Duration, Instant};

/// Spins, then yields the core to ranks that may need it, then sleeps.
#[derive(Default)]
pub struct Backoff {
    attempts: u32,
    since: Option<Instant>,
}

const SPINS: u32 = 32;
const YIELD_FOR: Duration = Duration::from_millis(50);

impl Backoff {
    pub fn pause(&mut self) {
        self.attempts = self.attempts.saturating_add(1);
        if self.attempts < SPINS {
            return std::hint::spin_loop();
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        if waited < YIELD_FOR {
            std::thread::yield_now();
        } else {
            // A small share of the wait so far, so that oversleeping never matters.
            std::thread::sleep((waited / 1000).min(Duration::from_millis(1)));
        }
    }

    /// About how long it has been since the first pause.
    pub fn waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

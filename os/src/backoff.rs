//! Waiting that is quick when the wait is short and cheap when it is long.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Spins, then yields the core to ranks that may need it, then sleeps.
#[derive(Default)]
pub struct Backoff {
    attempts: u32,
    since: Option<Instant>,
}

const SPINS: u32 = 32;
const YIELD_FOR: Duration = Duration::from_millis(50);

thread_local!(static HAS_WORKED: Cell<bool> = const { Cell::new(false) });

/// On the host, the thread that waits for a stream is the one that runs it, and must not doze.
pub fn note_work() {
    HAS_WORKED.set(true);
}

impl Backoff {
    pub fn pause(&mut self) {
        if HAS_WORKED.take() {
            *self = Self::default();
        }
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

    /// About how long it has been since the first pause, or since the thread last had work.
    pub fn waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_starts_the_wait_anew() {
        let mut backoff = Backoff::default();
        while backoff.waited() < YIELD_FOR {
            backoff.pause();
        }
        note_work();
        backoff.pause();
        assert_eq!(backoff.waited(), Duration::ZERO);
    }
}

//! The clock by which the engine's state machines are polled.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The time since this process first asked.
pub fn now() -> Duration {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    EPOCH.elapsed()
}

//! Says who holds the job up, once that has lasted a minute.

use std::sync::Once;
use std::time::Duration;

use ringwright_telemetry::StallDetector;

use super::sampler;

/// A peer that is this late is worth a warning, though it may only be writing a checkpoint.
pub(crate) const LONG_WAIT: Duration = Duration::from_secs(60);

/// Starts a thread that logs a warning when this process's calls have not advanced for a minute. It
/// looks only while `is_busy` returns true. A second call does nothing.
pub fn warn_of_stalls(is_busy: fn() -> bool) {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let builder = std::thread::Builder::new().name("ringwright-watch".into());
        // A job goes on without its warnings.
        let _ = builder.spawn(move || watch(is_busy));
    });
}

fn watch(is_busy: fn() -> bool) {
    let mut detector = StallDetector::default();
    let mut has_warned = false;
    loop {
        std::thread::sleep(LONG_WAIT / 6);
        let mut diagnosis = None;
        if is_busy() {
            let mut snapshot = sampler::snapshot();
            detector.diagnose(&mut snapshot);
            diagnosis = snapshot.diagnosis;
        }
        let is_stalled = diagnosis.is_some() && detector.stalled_for() >= LONG_WAIT;
        if let Some(diagnosis) = diagnosis
            && is_stalled
            && !has_warned
        {
            tracing::warn!(
                "{}: {}. `ringwright top` shows more",
                diagnosis.headline,
                diagnosis.cause
            );
        }
        has_warned = is_stalled;
    }
}

//! Says who holds the job up, once that has lasted a minute.

use std::sync::Once;

use ringwright_runtime::internal::LATE;
use ringwright_telemetry::StallDetector;

use crate::comm::Comm;

pub fn start() {
    static STARTED: Once = Once::new();
    STARTED
        .call_once(|| _ = std::thread::Builder::new().name("ringwright-watch".into()).spawn(watch));
}

fn watch() {
    let (mut sampler, mut has_warned) = (StallDetector::default(), false);
    loop {
        std::thread::sleep(LATE / 6);
        let is_busy = |comm: &std::sync::Arc<Comm>| {
            comm.ready().map_or(true, |ready| ready.streams.is_idle() == Ok(false))
        };
        let diagnosis = Comm::all()
            .iter()
            .any(is_busy)
            .then(|| {
                let mut snapshot = ringwright_runtime::watch::snapshot();
                sampler.diagnose(&mut snapshot);
                snapshot.diagnosis
            })
            .flatten();
        match diagnosis.filter(|_| sampler.stalled_for() >= LATE) {
            Some(_) if has_warned => {}
            Some(diagnosis) => {
                tracing::warn!(
                    "{}: {}. `ringwright top` shows more",
                    diagnosis.headline,
                    diagnosis.cause
                );
                has_warned = true;
            }
            None => has_warned = false,
        }
    }
}

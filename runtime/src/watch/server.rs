//! The one socket on which this process serves its snapshots to `ringwright top`.

use std::io::ErrorKind;
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;
use ringwright_os::process;
use ringwright_telemetry::socket::Server;

use super::sampler;

static RUNNING: Mutex<Weak<Server>> = Mutex::new(Weak::new());

/// The C library's devices are never dropped, nor are those of a program that calls `exit`.
extern "C" fn unlink_at_exit() {
    if let Some(server) = RUNNING.try_lock().and_then(|running| running.upgrade()) {
        server.unlink();
    }
}

/// Starts the server unless it runs. A job goes on without it.
pub(crate) fn shared() -> Option<Arc<Server>> {
    static AT_EXIT: Once = Once::new();
    let mut running = RUNNING.lock();
    if let Some(server) = running.upgrade().filter(|server| server.is_own()) {
        return Some(server);
    }
    match Server::start(sampler::snapshot) {
        Ok(server) => {
            AT_EXIT.call_once(|| process::at_exit(unlink_at_exit));
            *running = Arc::downgrade(&server);
            Some(server)
        }
        Err(error) if error.kind() == ErrorKind::Unsupported => None,
        Err(error) => {
            tracing::warn!("`ringwright top` will not see this process: {error}");
            None
        }
    }
}

//! Leaves the calls of CUDA graphs alone, unless they have been asked for.
//!
//! If a captured call reports its channels, NCCL puts a host function before its kernel, which
//! makes every replay slower. NCCL reads the mask before it announces a call, so a change here
//! takes effect from the next call on.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ringwright_telemetry::publisher::GRAPHS_VARIABLE;

use crate::handle::Kind;

static ARE_FOLLOWED: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os(GRAPHS_VARIABLE).is_some_and(|value| value == "1"));
static IS_SKIPPING: AtomicBool = AtomicBool::new(false);
static HAS_SKIPPED: AtomicBool = AtomicBool::new(false);

/// Reads the variable, which the program may change later.
pub fn start() {
    LazyLock::force(&ARE_FOLLOWED);
}

pub fn wants_channels() -> bool {
    !IS_SKIPPING.load(Relaxed)
}

/// The kind of handle for the call that NCCL is announcing.
pub fn note_call(is_captured: bool) -> Kind {
    let is_skipped = is_captured && !*ARE_FOLLOWED;
    let lacks_channels = IS_SKIPPING.swap(is_skipped, Relaxed);
    if is_skipped {
        HAS_SKIPPED.store(true, Relaxed);
        Kind::SkippedCall
    } else if lacks_channels {
        Kind::CallWithoutChannels
    } else {
        Kind::Communicator
    }
}

pub fn warning() -> Option<String> {
    let text = "the calls in this job's CUDA graphs are not shown; `watch --graphs` follows them";
    HAS_SKIPPED.load(Relaxed).then(|| text.into())
}

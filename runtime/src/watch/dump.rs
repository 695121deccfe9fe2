//! A snapshot left in a folder when the process first fails, aborts or is told to end.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;

use ringwright_telemetry::publisher::{self, EXTENSION};
use ringwright_telemetry::recording::Writer;
use ringwright_telemetry::snapshot::Process;

use super::call_log;
pub use super::paths::DUMP_VARIABLE as VARIABLE;
use super::paths::{DUMP_FOLDER, file_stem};
use crate::Error;

fn write(folder: &Path, reason: &str) -> io::Result<PathBuf> {
    let mut snapshot = super::sampler::snapshot();
    let rank = snapshot.ranks.first().map_or(0, |state| state.rank);
    let process = Process { host: ringwright_os::machine::host_name(), pid: std::process::id() };
    for rank_state in &mut snapshot.ranks {
        rank_state.process = Some(process.clone().into());
    }
    snapshot.recent = call_log::recent();
    snapshot.warnings.push(format!("rank {rank} wrote its dump because {reason}"));
    let path = folder.join(format!("rank{rank}-{}.{EXTENSION}", file_stem()));
    std::fs::create_dir_all(folder)?;
    Writer::new(File::create(&path)?)?.add(&snapshot)?;
    Ok(path)
}

/// Later failures only follow from the first.
fn dump(reason: impl FnOnce() -> String) {
    static FIRST: Once = Once::new();
    let Some(folder) = &*DUMP_FOLDER else { return };
    FIRST.call_once(|| match write(folder, &reason()) {
        Ok(path) => {
            tracing::warn!("wrote {path:?}; `ringwright top {}` explains it", folder.display())
        }
        Err(error) => tracing::warn!("cannot write a dump to {folder:?}: {error}"),
    });
}

pub fn on_failure(error: &Error) {
    publisher::note_failure();
    dump(|| error.to_string());
}

pub fn on_termination() {
    static INSTALL: Once = Once::new();
    if DUMP_FOLDER.is_some() {
        INSTALL.call_once(|| {
            if let Err(error) =
                ringwright_os::process::precede_with(|| dump(|| "it was told to end".into()))
            {
                tracing::warn!("there will be no dump on SIGTERM: {error}");
            }
        });
    }
}

//! The file of `--metrics`.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ringwright_telemetry::metrics::prometheus;
use ringwright_telemetry::snapshot::Snapshot;
use ringwright_text::BadInput;

use crate::output::{self, cannot_write};

/// It replaces a plain file at once, so that a collector never reads half of it.
pub fn write(path: &Path, job: &Snapshot) -> Result<(), BadInput> {
    let text = prometheus(job);
    if path.symlink_metadata().is_ok_and(|kind| !kind.is_file()) {
        return output::file(path, text.as_bytes());
    }
    let replace = || {
        let path = std::path::absolute(path)?;
        let mut builder = tempfile::Builder::new();
        builder.permissions(PermissionsExt::from_mode(0o666));
        let mut file = builder.tempfile_in(path.parent().unwrap_or(&path))?;
        file.write_all(text.as_bytes())?;
        Ok(file.persist(&path).map(drop)?)
    };
    replace().map_err(|error| cannot_write(path, error))
}

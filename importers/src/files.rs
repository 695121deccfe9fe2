//! Tells NCCL's logs from flight-recorder dumps, and hands the files to their importer.

use std::path::{Path, PathBuf};

use ringwright_text::{BadInput, file_error};

use crate::setting::Imported;
use crate::{flight_recorder, nccl_logs};

const MAX_FILES: usize = 1 << 17;

fn files_of(path: &Path) -> Result<Vec<PathBuf>, BadInput> {
    let metadata = path.metadata().map_err(|error| file_error(path, error))?;
    if metadata.is_file() {
        return Ok(vec![path.into()]);
    }
    if !metadata.is_dir() {
        return Err(file_error(path, "it has to be read twice, so it must be a plain file"));
    }
    let entries = path.read_dir().map_err(|error| file_error(path, error))?.flatten();
    let paths = entries.map(|entry| entry.path());
    let mut files: Vec<_> = paths.filter(|path| path.is_file()).take(MAX_FILES + 1).collect();
    files.sort();
    Ok(files)
}

/// A folder stands for its files.
pub fn import(paths: &[PathBuf]) -> Result<Imported, BadInput> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(files_of(path)?);
    }
    if !(1..=MAX_FILES).contains(&files.len()) {
        let cause = format!("an import takes 1 to {MAX_FILES} files, not {}", files.len());
        return Err(BadInput(cause));
    }
    let mut dumps = Vec::new();
    let mut logs = Vec::new();
    for path in files {
        if flight_recorder::is_dump(&path)? {
            dumps.push(path);
        } else {
            logs.push(path);
        }
    }
    match (dumps.first(), logs.first()) {
        (Some(dump), Some(log)) => Err(file_error(
            log,
            format!("it is no flight-recorder dump, as {dump:?} is; import one kind at a time"),
        )),
        (Some(_), None) => flight_recorder::import(&dumps),
        (None, _) => nccl_logs::import(&logs),
    }
}

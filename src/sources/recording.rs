//! A file of snapshots.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use ringwright_telemetry::recording::Reader;
use ringwright_text::{BadInput, file_error};
use ringwright_tui::App;

fn open(path: &Path) -> std::io::Result<Reader<BufReader<File>>> {
    Reader::new(BufReader::new(File::open(path)?))
}

/// Whether the file claims to be one, of whatever format. A pipe is taken for one unread.
pub fn is_recording(path: &Path) -> bool {
    let starts_so = || {
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
        read.is_ok() && String::from_utf8_lossy(&start).contains("\"ringwright_recording\"")
    };
    !path.is_dir() && (!path.is_file() || starts_so())
}

/// What comes before a cut or a damaged line is kept.
pub fn play(path: &Path) -> Result<App, BadInput> {
    let mut error = None;
    let frames = open(path)
        .map_err(|error| file_error(path, error))?
        .map_while(|frame| frame.map_err(|cause| error = Some(cause)).ok());
    let mut app = App::playing(frames);
    match (app.last_mut(), error) {
        (None, Some(error)) => return Err(file_error(path, error)),
        (None, None) => return Err(file_error(path, "it holds no snapshot")),
        (Some(last), Some(error)) => {
            last.warnings.push(format!("the recording ends early: {error}"))
        }
        _ => {}
    }
    Ok(app)
}

//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ringwright_text::BadInput;
use serde::Serialize;

/// The Python package names a file in this, so that one run gives it both the JSON and the text.
const TEXT_FILE_VARIABLE: &str = "RINGWRIGHT_TEXT_FILE";

pub fn text(value: &(impl Display + Serialize), json: bool) -> Result<String, BadInput> {
    let text = if json {
        serde_json::to_string_pretty(value).map(|json| json + "\n")
    } else {
        Ok(value.to_string())
    };
    text.map_err(|error| BadInput(format!("cannot write the result: {error}")))
}

/// A reader that has gone away, as `head` does, is no error.
pub fn result(value: &(impl Display + Serialize), json: bool) -> Result<(), BadInput> {
    if let Some(path) = std::env::var_os(TEXT_FILE_VARIABLE) {
        file(Path::new(&path), value.to_string().as_bytes())?;
    }
    match io::stdout().write_all(text(value, json)?.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(BadInput(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn note(text: impl Display) {
    // In one piece, since processes share it. If it is closed there is nowhere left to complain.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn cannot_write(path: &Path, error: io::Error) -> BadInput {
    BadInput(format!("cannot write {path:?}: {error}"))
}

pub fn file(path: &Path, contents: &[u8]) -> Result<(), BadInput> {
    std::fs::write(path, contents).map_err(|error| cannot_write(path, error))
}

/// A bar on standard error, if that is a terminal and the work takes a while.
pub struct Progress(ProgressBar);

impl Progress {
    const STEPS: u64 = 1000;
    const MAX_WAIT: Duration = Duration::from_secs(1);

    pub fn new() -> Self {
        let style = ProgressStyle::with_template("simulating {wide_bar} {percent:>3}% {elapsed}");
        Self(
            ProgressBar::new(Self::STEPS)
                .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar())),
        )
    }

    pub fn callback(&self) -> Rc<dyn Fn(f64)> {
        Rc::new(self.setter())
    }

    pub fn setter(&self) -> impl Fn(f64) + Sync + use<> {
        let bar = self.0.clone();
        move |share| {
            if bar.elapsed() >= Self::MAX_WAIT {
                bar.set_position((share * Self::STEPS as f64) as u64);
            }
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// Where a file is, or would be once it is made.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|_| {
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let folder = folder.unwrap_or(Path::new(".")).canonicalize()?;
        Ok(folder.join(path.file_name().unwrap_or_default()))
    })
}

/// Refuses, before the work starts, outputs that could not be written or would overwrite an input or
/// each other. It changes nothing.
pub fn check_paths<'a>(
    inputs: &[impl AsRef<Path>],
    outputs: impl IntoIterator<Item = &'a Option<PathBuf>>,
) -> Result<(), BadInput> {
    let mut earlier = Vec::new();
    for path in outputs.into_iter().flatten() {
        let fail = |error| cannot_write(path, error);
        let place = resolved(path).map_err(fail)?;
        let is_there = |input: &&Path| input.canonicalize().is_ok_and(|input| input == place);
        if let Some(input) = inputs.iter().map(AsRef::as_ref).find(is_there) {
            return Err(BadInput(format!("the output would overwrite {input:?}")));
        }
        let opened = match path.metadata() {
            // Opening a pipe would wait for its reader, and closing it would end the reading.
            Ok(kind) if !kind.is_file() && !kind.is_dir() => continue,
            Ok(_) => File::options().append(true).open(path),
            Err(_) => tempfile::tempfile_in(place.parent().unwrap_or(&place)),
        };
        opened.map_err(fail)?;
        if earlier.contains(&place) {
            return Err(BadInput(format!("two outputs name the same file, {path:?}")));
        }
        earlier.push(place);
    }
    Ok(())
}

//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ringwright_scenarios::BadInput;
use serde::Serialize;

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

pub fn file(path: &Path, contents: &[u8]) -> Result<(), BadInput> {
    std::fs::write(path, contents)
        .map_err(|error| BadInput(format!("cannot write {path:?}: {error}")))
}

/// A bar on standard error, if that is a terminal and the work takes a while.
pub struct Progress(ProgressBar);

impl Progress {
    const STEPS: u64 = 1000;
    const PATIENCE: Duration = Duration::from_secs(1);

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
            if bar.elapsed() >= Self::PATIENCE {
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

pub fn refuse_to_overwrite(input: &Path, output: &Path) -> Result<(), BadInput> {
    match output
        .canonicalize()
        .is_ok_and(|output| input.canonicalize().is_ok_and(|input| input == output))
    {
        true => Err(BadInput(format!("the output would overwrite {input:?}"))),
        false => Ok(()),
    }
}

/// For a file that is written after long work. It changes nothing.
pub fn refuse_if_unwritable(path: &Path) -> Result<(), BadInput> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let opened = match path.exists() {
        true => std::fs::File::options().append(true).open(path),
        false => tempfile::tempfile_in(folder),
    };
    opened.map(drop).map_err(|error| BadInput(format!("cannot write {path:?}: {error}")))
}

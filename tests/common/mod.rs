//! Running the binary.
#![allow(dead_code, reason = "each test file uses some of these")]

use std::io::Write;
use std::ops::Deref;
use std::process::{Command, Output};

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }
}

impl Finished {
    /// The message with which bad input was refused.
    #[track_caller]
    pub fn error_text(self) -> String {
        assert_eq!((self.status, &*self.stdout), (Some(2), ""), "{self:?}");
        self.stderr
    }
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringwright"));
    command.args(arguments);
    command
}

pub fn ringwright(arguments: &[&str]) -> Finished {
    command(arguments).output().unwrap().into()
}

/// The JSON of a command that must end with `status`.
#[track_caller]
pub fn json(arguments: &[&str], status: i32) -> serde_json::Value {
    let finished = ringwright(&[arguments, &["--json"]].concat());
    assert_eq!(finished.status, Some(status), "{finished:?}");
    let document: serde_json::Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(document["schema"], 1);
    document
}

/// A temporary file, which dereferences to its path.
pub struct File(tempfile::TempPath);

impl Deref for File {
    type Target = str;

    fn deref(&self) -> &str {
        self.0.to_str().unwrap()
    }
}

pub fn file(bytes: &[u8]) -> File {
    let mut file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    file.write_all(bytes).unwrap();
    File(file.into_temp_path())
}

pub fn scenario(text: &str) -> File {
    file(text.as_bytes())
}

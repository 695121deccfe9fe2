//! The form in which snapshots travel and are kept: a header line, then a line of JSON for each.

use std::io;
use std::io::{BufRead, ErrorKind, Read, Write};

use ringwright_types::units::{Bytes, MIB};
use serde::{Deserialize, Serialize};

use crate::snapshot::Snapshot;

/// Fields may be added to a snapshot without changing it.
const VERSION: u32 = 1;
const MAX_LINE: u64 = 256 * MIB;

#[derive(Serialize, Deserialize)]
struct Header {
    ringwright_recording: u32,
}

pub struct Writer<W: Write>(W);

impl<W: Write> Writer<W> {
    pub fn new(to: W) -> io::Result<Self> {
        let mut writer = Self(to);
        writer.line(&Header { ringwright_recording: VERSION })?;
        Ok(writer)
    }

    pub fn add(&mut self, snapshot: &Snapshot) -> io::Result<()> {
        self.line(snapshot)
    }

    fn line(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.0.write_all((serde_json::to_string(value)? + "\n").as_bytes())
    }
}

/// Yields each snapshot. A last line that is cut short is an error of kind `UnexpectedEof`.
pub struct Reader<R: BufRead> {
    from: R,
    lines: u64,
}

fn invalid(cause: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause)
}

impl<R: BufRead> Reader<R> {
    pub fn new(mut from: R) -> io::Result<Self> {
        let mut line = Vec::new();
        from.by_ref().take(1024).read_until(b'\n', &mut line)?;
        match serde_json::from_slice(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line)) {
            Ok(Header { ringwright_recording: 1..=VERSION }) => Ok(Self { from, lines: 1 }),
            Ok(Header { ringwright_recording: other }) => Err(invalid(format!(
                "the recording has format {other}, and this release reads up to {VERSION}"
            ))),
            Err(_) => Err(invalid("it is not a Ringwright recording".into())),
        }
    }
}

impl<R: BufRead> Iterator for Reader<R> {
    type Item = io::Result<Snapshot>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut line = Vec::new();
        while line.trim_ascii().is_empty() {
            self.lines += 1;
            line.clear();
            match self.from.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
                Ok(0) => return None,
                Ok(_) => {}
                Err(error) => return Some(Err(error)),
            }
        }
        Some(serde_json::from_slice(&line).map_err(|error| match self.lines {
            number if line.len() as u64 >= MAX_LINE => {
                invalid(format!("line {number} is over {}", Bytes(MAX_LINE)))
            }
            number if line.ends_with(b"\n") => {
                invalid(format!("line {number} is damaged: {error}"))
            }
            number => io::Error::new(
                ErrorKind::UnexpectedEof,
                format!("it is cut short in line {number}"),
            ),
        }))
    }
}

//! Logs of any length, a line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::BadInput;
use crate::source::{encoding_of, printable, without_colours};

/// A longer line is read as several.
const MAX_LINE_BYTES: u64 = 1 << 20;

pub fn refusal(path: &Path, cause: impl std::fmt::Display) -> BadInput {
    BadInput(printable(&format!("{}: {cause}", path.display())))
}

/// Gives `each` the lines in lower case and without colours. Its errors get the line's number.
pub fn read(path: &Path, mut each: impl FnMut(&str) -> Result<(), String>) -> Result<(), BadInput> {
    let mut file = BufReader::new(File::open(path).map_err(|error| refusal(path, error))?);
    let start = file.fill_buf().map_err(|error| refusal(path, error))?;
    if start.starts_with(&[0x1f, 0x8b]) {
        return Err(refusal(path, "it is compressed; unpack it first"));
    }
    let encoding = Some(encoding_of(start).0);
    let decoded = DecodeReaderBytesBuilder::new().encoding(encoding).strip_bom(true).build(file);
    let (mut decoded, mut bytes) = (BufReader::new(decoded), Vec::new());
    for number in 1u64.. {
        bytes.clear();
        let read = decoded.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes);
        if read.map_err(|error| refusal(path, error))? == 0 {
            break;
        }
        if bytes.len() as u64 == MAX_LINE_BYTES && bytes.iter().all(|&byte| byte == 0) {
            return Err(refusal(path, "it is not text"));
        }
        let text = without_colours(&String::from_utf8_lossy(&bytes)).to_lowercase();
        let text = text.replace(['\t', '\u{a0}'], " ");
        let mut lines = text.split(['\r', '\n']).filter(|line| !line.is_empty());
        lines
            .try_for_each(&mut each)
            .map_err(|cause| refusal(path, format!("line {number}: {cause}")))?;
    }
    Ok(())
}

/// A pattern that is compiled once.
macro_rules! pattern {
    ($text:expr) => {{
        static COMPILED: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($text).expect("a valid pattern"));
        &*COMPILED
    }};
}
pub(crate) use pattern;

//! Logs of any length, which are read a line at a time.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{BadInput, file_error};
use crate::source::{decode, open};
use crate::terminal::without_colours;

/// A longer line is read as several.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// Gives `each` the lines in lower case and without colours. Its errors get the line's number.
pub fn read(path: &Path, mut each: impl FnMut(&str) -> Result<(), String>) -> Result<(), BadInput> {
    let io_error = |error| file_error(path, error);
    let file = open(path).map_err(io_error)?;
    let mut reader = BufReader::new(DecodeReaderBytesBuilder::new().build(file));
    let mut bytes = Vec::new();
    for number in 1u64.. {
        bytes.clear();
        reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).map_err(io_error)?;
        if bytes.is_empty() {
            break;
        }
        if bytes.len() as u64 == MAX_LINE_BYTES && bytes.iter().all(|&byte| byte == 0) {
            return Err(file_error(path, "it is not text"));
        }
        let text = without_colours(&decode(&bytes)).to_lowercase().replace('\t', " ");
        for line in text.split(['\r', '\n']).filter(|line| !line.is_empty()) {
            each(line).map_err(|cause| file_error(path, format!("line {number}: {cause}")))?;
        }
    }
    Ok(())
}

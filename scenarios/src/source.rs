//! Reading text files as people save them.

use std::borrow::Cow;
use std::io::Read;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use ringwright_types::names;
use ringwright_types::units::{Bytes, MIB};

use crate::lines::pattern;
use crate::{BadInput, examples};

const MAX_FILE_BYTES: u64 = 16 * MIB;

/// A text, and the name by which messages refer to it.
pub struct Source {
    pub name: String,
    pub text: String,
}

/// Text that is safe to print: control characters are spelled out.
pub fn printable(text: &str) -> String {
    let spell =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(spell).collect()
}

impl Source {
    pub fn file(path: &Path) -> Result<Self, BadInput> {
        let name = printable(&path.to_string_lossy());
        let fail = |cause: String| BadInput(format!("{name}: {cause}"));
        let mut bytes = Vec::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        if read.map_err(|error| fail(error.to_string()))? as u64 > MAX_FILE_BYTES {
            return Err(fail(format!("the file is over the limit of {}", Bytes(MAX_FILE_BYTES))));
        }
        let text = decode(&bytes).map_err(fail)?;
        Ok(Self { name, text })
    }

    /// A file, or else the built-in example of that name.
    pub fn scenario(path: &Path) -> Result<Self, BadInput> {
        let name = path.to_string_lossy();
        if path.exists() && !path.is_dir() || name.contains(['/', '\\', '.']) {
            return Self::file(path);
        }
        let text = names::choose("file or example", &name, examples::ALL).map_err(BadInput)?;
        Ok(Self { name: name.into_owned(), text: text.to_owned() })
    }
}

/// The text without a terminal's escape sequences.
pub(crate) fn without_colours(text: &str) -> Cow<'_, str> {
    pattern!(r"\x1b\[[0-9;]*[A-Za-z]").replace_all(text, "")
}

/// The encoding of a file that starts with `bytes`, and the length of its mark.
pub(crate) fn encoding_of(bytes: &[u8]) -> (&'static Encoding, usize) {
    Encoding::for_bom(bytes).unwrap_or(match bytes {
        [0, 1..=255, ..] => (UTF_16BE, 0),
        [1..=255, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    })
}

pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let (encoding, mark) = encoding_of(bytes);
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    // A comment in another encoding does no harm.
    let is_damaged = |line: &str| {
        line.split('#').next().is_some_and(|code| code.contains(char::REPLACEMENT_CHARACTER))
    };
    match text.lines().position(|line| malformed && is_damaged(line)) {
        Some(index) => Err(format!("line {} is not {} text", index + 1, encoding.name())),
        // Pasted text brings no-break spaces, which would become part of a key or a value.
        None => Ok(text.replace('\u{a0}', " ")),
    }
}

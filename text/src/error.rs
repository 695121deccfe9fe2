//! The error of every reader.

use std::fmt;
use std::path::Path;

use crate::terminal::printable;

/// Input that cannot be used. The text names the place and the cause.
#[derive(Debug, PartialEq)]
pub struct BadInput(pub String);

impl fmt::Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadInput {}

impl From<ringwright_types::Error> for BadInput {
    fn from(error: ringwright_types::Error) -> Self {
        Self(error.to_string())
    }
}

/// An error that names the file in which it was found.
pub fn file_error(path: &Path, cause: impl fmt::Display) -> BadInput {
    BadInput(printable(&format!("{}: {cause}", path.display())))
}

//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, Write};

use ringwright_scenarios::BadInput;
use serde::Serialize;

/// A reader that has gone away, as `head` does, is no error.
pub fn result(value: &(impl Display + Serialize), json: bool) -> Result<(), BadInput> {
    let text = if json {
        serde_json::to_string_pretty(value).map(|json| json + "\n")
    } else {
        Ok(value.to_string())
    };
    match text.map_err(io::Error::from).and_then(|text| io::stdout().write_all(text.as_bytes())) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(BadInput(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn note(text: impl Display) {
    // With standard error closed there is nowhere left to complain.
    let _ = writeln!(io::stderr(), "{text}");
}

//! The scenarios that are built into the binary.

use std::path::Path;

use ringwright_text::{BadInput, Source};
use ringwright_types::names;

macro_rules! examples {
    ($($name:literal),+ $(,)?) => { &[$(($name, include_str!(concat!("../examples/", $name, ".yaml")))),+] };
}

/// Each example's name and text. The text starts with a comment that says what it shows.
pub const ALL: &[(&str, &str)] = examples![
    "tensor-parallel",
    "decode-graph",
    "two-nodes",
    "llama-training",
    "llama-serving",
    "slow-nic",
    "noisy-cluster",
    "leaked-groups",
    "reduce-scatter-scratch",
    "nonblocking-race",
    "graph-capture-fifo",
    "ipc-export-fails"
];

/// Reads a file, or else the built-in example of that name. `-` is standard input.
pub fn file_or_example(path: &Path) -> Result<Source, BadInput> {
    let name = path.to_string_lossy();
    if name == "-" {
        return Source::standard_input();
    }
    if path.exists() && !path.is_dir() || name.contains(['/', '\\', '.']) {
        return Source::file(path);
    }
    let text = names::choose("file or example", &name, ALL).map_err(BadInput)?;
    Ok(Source { name: name.into_owned(), text: text.to_owned() })
}

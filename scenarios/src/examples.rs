//! The scenarios that are built into the binary.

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

//! Which machine and which process this is.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

use ringwright_engine::topology::Location;
use ringwright_engine::{Error, Result};

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::Unavailable(format!("no random numbers: {error}")))?;
    Ok(bytes)
}

/// A machine is a running kernel's network namespace. Containers repeat process ids, so a process
/// is a random number.
pub fn location(device: u128) -> Location {
    static KNOWN: OnceLock<(u64, u64)> = OnceLock::new();
    let &(node, salt) = KNOWN.get_or_init(|| {
        let mut hasher = DefaultHasher::new();
        let names = ["boot_id", "../hostname"]
            .map(|file| std::fs::read(format!("/proc/sys/kernel/random/{file}")).ok());
        (names, std::fs::read_link("/proc/self/ns/net").ok()).hash(&mut hasher);
        (hasher.finish(), random().map_or(0, u64::from_ne_bytes))
    });
    Location { node, process: salt ^ u64::from(std::process::id()), device }
}

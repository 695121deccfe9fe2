//! The engine's settings, and the environment variables that stand for them.

use std::time::Duration;

use crate::algorithms::Algorithm;
use crate::arena::MAX_CHANNELS;
use crate::named_enum;
use crate::units::{self, MIB};

named_enum! {
    /// How large messages travel.
    #[non_exhaustive]
    Transport, "transport" {
        /// Straight between the callers' buffers where peers can address them, else staged.
        Auto = "auto" | "direct",
        /// Always through the staging pool.
        Staged = "staged",
        /// Through a pool in host memory, with no traffic between devices.
        Host = "host" | "shm",
        /// Over TCP, even within a machine. Ranks that met within one process use host memory.
        Tcp = "tcp",
        /// Like `Tcp`, over libfabric with any provider.
        Fabric = "fabric" | "libfabric",
    }
}

/// Settings for the communicators of a device. All ranks of a communicator must use the same
/// `transport`, `algorithm` and `max_channels`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// How long a rank waits for another before the communicator fails. `None` waits for ever.
    pub timeout: Option<Duration>,
    /// The most device memory that communicators and the pool may hold on one device.
    pub budget: Option<u64>,
    /// The size of each device's staging pool.
    pub pool_bytes: u64,
    /// How large messages travel.
    pub transport: Transport,
    /// An algorithm to use wherever it applies, instead of the cheapest.
    pub algorithm: Option<Algorithm>,
    /// The most channels for one operation; on a GPU a channel is a thread block.
    pub max_channels: Option<u32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Some(Duration::from_secs(30 * 60)),
            budget: None,
            pool_bytes: 64 * MIB,
            transport: Transport::Auto,
            algorithm: None,
            max_channels: None,
        }
    }
}

impl Config {
    /// The environment variables that [`Self::set`] understands.
    pub const VARIABLES: &[&str] = &[
        "RINGWRIGHT_TIMEOUT",
        "RINGWRIGHT_BUDGET",
        "RINGWRIGHT_POOL",
        "RINGWRIGHT_TRANSPORT",
        "RINGWRIGHT_ALGORITHM",
        "RINGWRIGHT_MAX_CHANNELS",
    ];

    /// Applies one variable, such as `RINGWRIGHT_TIMEOUT=90s`.
    pub fn set(&mut self, variable: &str, value: &str) -> Result<(), String> {
        let unless = |word: &str| (!units::same_name(value.trim(), word)).then_some(value);
        match variable {
            "RINGWRIGHT_TIMEOUT" => match unless("none").map(units::parse_time).transpose()? {
                Some(Duration::ZERO) => {
                    return Err("a timeout of 0 always fails; use `none`".into());
                }
                timeout => self.timeout = timeout,
            },
            "RINGWRIGHT_BUDGET" => {
                self.budget = unless("none").map(units::parse_size).transpose()?
            }
            "RINGWRIGHT_POOL" => self.pool_bytes = units::parse_size(value)?,
            "RINGWRIGHT_TRANSPORT" => self.transport = value.parse()?,
            "RINGWRIGHT_ALGORITHM" => {
                self.algorithm = unless("auto").map(str::parse).transpose()?
            }
            "RINGWRIGHT_MAX_CHANNELS" => {
                let channels = value.trim().parse().ok().filter(|n| (2..=MAX_CHANNELS).contains(n));
                let wrong =
                    || format!("`{}` is not from 2 to {MAX_CHANNELS}", value.escape_debug());
                self.max_channels = Some(channels.ok_or_else(wrong)?);
            }
            _ => return Err(units::unknown("variable", variable, Self::VARIABLES.iter().copied())),
        }
        Ok(())
    }
}

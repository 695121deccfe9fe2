//! The engine's settings, and the environment variables that stand for them.

use std::time::Duration;

use ringwright_types::units::{self, MIB};
use ringwright_types::{impl_names, names};
use serde::{Deserialize, Serialize};

use crate::algorithms::Algorithm;

/// The most channels that one operation can have.
pub const MAX_CHANNELS: u32 = 256;

/// How large messages travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
#[non_exhaustive]
pub enum Transport {
    /// Straight between the callers' buffers where peers can address them, else staged.
    #[strum(to_string = "auto", serialize = "direct")]
    Auto,
    /// Always through the scratch pool.
    #[strum(to_string = "staged")]
    Staged,
    /// Through a pool in host memory, with no traffic between devices.
    #[strum(to_string = "host", serialize = "shm")]
    Host,
    /// Over TCP, even within a machine. Ranks created within one process use host memory.
    #[strum(to_string = "tcp")]
    Tcp,
    /// Like `Tcp`, over libfabric with any provider.
    #[strum(to_string = "fabric", serialize = "libfabric")]
    Fabric,
    /// Like `Tcp`, over the net plugin that `NCCL_NET_PLUGIN` names.
    #[strum(to_string = "plugin")]
    Plugin,
}

impl Transport {
    /// Whether even the ranks of one machine use a network.
    pub fn is_network(self) -> bool {
        matches!(self, Self::Tcp | Self::Fabric | Self::Plugin)
    }

    /// Whether GPUs may write to each other's memory.
    #[doc(hidden)]
    pub fn allows_device_pools(self) -> bool {
        matches!(self, Self::Auto | Self::Staged)
    }
}

impl_names!(Transport, "transport");

/// When NVLink's switches sum an all-reduce, which changes the order of summation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
#[non_exhaustive]
pub enum Nvls {
    /// Never.
    #[strum(to_string = "off", serialize = "0")]
    Off,
    /// Where that is expected to be faster.
    #[strum(to_string = "on", serialize = "1")]
    On,
    /// Wherever they can.
    #[strum(to_string = "always")]
    Always,
}

impl_names!(Nvls, "value");

/// Settings for the communicators of a device. All ranks of a communicator must use the same
/// `transport`, `algorithm` and `max_channels`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// How long a rank waits for another before the communicator fails. `None` waits for ever.
    pub timeout: Option<Duration>,
    /// The most device memory that communicators and the pool may hold on one device.
    pub budget: Option<u64>,
    /// The size of each device's scratch pool.
    pub pool_bytes: u64,
    /// How large messages travel.
    pub transport: Transport,
    /// An algorithm to use wherever it applies, instead of the cheapest.
    pub algorithm: Option<Algorithm>,
    /// The most channels for one operation; on a GPU a channel is a thread block.
    pub max_channels: Option<u32>,
    /// Whether GPUs of different machines may use NVLink, if all ranks allow it.
    pub mnnvl: bool,
    /// When NVLink's switches sum. The lowest choice of any rank holds for all.
    pub nvls: Nvls,
    /// Whether a kernel may be launched while the stream's previous one ends, if all ranks allow it.
    pub early_launch: bool,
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
            mnnvl: true,
            nvls: Nvls::Off,
            early_launch: true,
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
        "RINGWRIGHT_MNNVL",
        "RINGWRIGHT_NVLS",
        "RINGWRIGHT_EARLY_LAUNCH",
    ];

    /// Applies one variable, such as `RINGWRIGHT_TIMEOUT=90s`.
    pub fn set(&mut self, variable: &str, value: &str) -> Result<(), String> {
        let is = |word: &str| names::same_name(value.trim(), word);
        match variable {
            "RINGWRIGHT_TIMEOUT" if is("none") => self.timeout = None,
            "RINGWRIGHT_TIMEOUT" => self.timeout = Some(parse_timeout(value)?),
            "RINGWRIGHT_BUDGET" if is("none") => self.budget = None,
            "RINGWRIGHT_BUDGET" => self.budget = Some(units::parse_size(value)?),
            "RINGWRIGHT_POOL" => self.pool_bytes = units::parse_size(value)?,
            "RINGWRIGHT_TRANSPORT" => self.transport = value.parse()?,
            "RINGWRIGHT_ALGORITHM" if is("auto") => self.algorithm = None,
            "RINGWRIGHT_ALGORITHM" => self.algorithm = Some(value.parse()?),
            "RINGWRIGHT_MAX_CHANNELS" => self.max_channels = Some(parse_channels(value)?),
            "RINGWRIGHT_MNNVL" => self.mnnvl = parse_switch(value)?,
            "RINGWRIGHT_NVLS" => self.nvls = value.parse()?,
            "RINGWRIGHT_EARLY_LAUNCH" => self.early_launch = parse_switch(value)?,
            _ => return Err(names::unknown("variable", variable, Self::VARIABLES.iter().copied())),
        }
        Ok(())
    }
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = units::parse_time(text)?;
    if timeout.is_zero() {
        return Err("a timeout of 0 always fails; use `none`".into());
    }
    Ok(timeout)
}

fn parse_switch(text: &str) -> Result<bool, String> {
    names::choose("value", text, &[("on", true), ("off", false), ("1", true), ("0", false)])
}

fn parse_channels(text: &str) -> Result<u32, String> {
    match text.trim().parse() {
        Ok(channels @ 2..=MAX_CHANNELS) => Ok(channels),
        _ => Err(format!("`{}` is not from 2 to {MAX_CHANNELS}", text.escape_debug())),
    }
}

/// The settings on which a communicator's ranks must agree, because plans depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedSettings {
    pub transport: Transport,
    pub algorithm: Option<Algorithm>,
    pub max_channels: Option<u32>,
}

impl From<&Config> for SharedSettings {
    fn from(config: &Config) -> Self {
        let Config { transport, algorithm, max_channels, .. } = *config;
        Self { transport, algorithm, max_channels }
    }
}

/// A rank's limits for one communicator. Ranks may differ, and the strictest then holds for all.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CommOptions {
    /// The most thread blocks in a launch.
    pub max_blocks: u32,
    /// Whether GPUs may read and write each other's memory.
    pub allows_peer_access: bool,
    /// Whether processes that share a GPU are taken to run one at a time.
    pub is_time_sliced: bool,
    /// Whether captured calls register their buffers.
    pub registers_graphs: bool,
    /// Whether copy engines run the collectives that they can.
    pub prefers_copy_engines: bool,
    /// Whether GPUs of different machines may use NVLink.
    pub mnnvl: bool,
    pub nvls: Nvls,
    /// Whether a kernel may be launched while the stream's previous one ends.
    pub early_launch: bool,
}

impl Default for CommOptions {
    fn default() -> Self {
        Self {
            max_blocks: u32::MAX,
            allows_peer_access: true,
            is_time_sliced: true,
            registers_graphs: true,
            prefers_copy_engines: false,
            early_launch: true,
            mnnvl: true,
            nvls: Nvls::Off,
        }
    }
}

impl CommOptions {
    pub(crate) fn stricter_of(self, other: Self) -> Self {
        Self {
            max_blocks: self.max_blocks.min(other.max_blocks),
            allows_peer_access: self.allows_peer_access && other.allows_peer_access,
            is_time_sliced: self.is_time_sliced || other.is_time_sliced,
            registers_graphs: self.registers_graphs && other.registers_graphs,
            prefers_copy_engines: self.prefers_copy_engines && other.prefers_copy_engines,
            mnnvl: self.mnnvl && other.mnnvl,
            nvls: self.nvls.min(other.nvls),
            early_launch: self.early_launch && other.early_launch,
        }
    }

    /// The options together with the device's settings of the same names.
    pub fn under(self, config: &Config) -> Self {
        Self {
            mnnvl: self.mnnvl && config.mnnvl,
            nvls: self.nvls.max(config.nvls),
            early_launch: self.early_launch && config.early_launch,
            ..self
        }
    }
}

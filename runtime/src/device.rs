//! Opening devices.

use std::sync::Arc;

use ringwright_backends::gpu::{Gpu, Vendor};
use ringwright_backends::host::Host;
use ringwright_backends::level_zero;
use ringwright_backends::level_zero::LevelZero;
use ringwright_engine::comm::{Context, ContextDesc};
use ringwright_engine::hal;
use ringwright_os::process::process_id;
use ringwright_telemetry::socket::Server;
use ringwright_types::{impl_names, require};

use crate::watch::sampler;
use crate::{Config, Error, Result};

/// A kind of device.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize
)]
#[derive(strum::Display, strum::EnumMessage, strum::VariantArray, strum::VariantNames)]
#[non_exhaustive]
pub enum Backend {
    /// The machine's processors and memory. It is always there.
    #[strum(to_string = "host", serialize = "cpu")]
    Host,
    /// NVIDIA GPUs, through the driver.
    #[strum(to_string = "cuda")]
    Cuda,
    /// AMD GPUs, through ROCm 6 or 7.
    #[strum(to_string = "hip", serialize = "rocm")]
    Hip,
    /// Intel GPUs.
    #[strum(to_string = "level-zero")]
    LevelZero,
}

impl_names!(Backend, "backend");

impl Backend {
    /// The one that `RINGWRIGHT_BACKEND` names, if it is set.
    pub fn from_env() -> Result<Option<Self>> {
        let name = std::env::var("RINGWRIGHT_BACKEND").ok().filter(|name| !name.is_empty());
        let invalid = |cause| Error::Invalid(format!("RINGWRIGHT_BACKEND: {cause}"));
        name.map(|name| name.parse().map_err(invalid)).transpose()
    }

    /// A GPU backend that has a device, or else the host.
    pub fn detect() -> Self {
        Self::ALL[1..]
            .iter()
            .copied()
            .find(|gpus| gpus.device_count().is_ok())
            .unwrap_or(Self::Host)
    }

    /// How many devices there are. Where there are none, the error says why.
    pub fn device_count(self) -> Result<usize> {
        match self {
            Self::Host => Ok(1),
            Self::Cuda => Vendor::Nvidia.device_count(),
            Self::Hip => Vendor::Amd.device_count(),
            Self::LevelZero => level_zero::device_count(),
        }
    }

    pub(crate) fn vendor(self) -> Option<Vendor> {
        match self {
            Self::Cuda => Some(Vendor::Nvidia),
            Self::Hip => Some(Vendor::Amd),
            Self::Host | Self::LevelZero => None,
        }
    }

    #[doc(hidden)]
    pub fn open(self, index: usize) -> Result<Arc<dyn hal::Device>> {
        Ok(match self {
            Self::Host if index == 0 => Arc::new(Host::default()),
            Self::Host => {
                return Err(Error::Unavailable(format!("the host is device 0, not {index}")));
            }
            Self::Cuda => Arc::new(Gpu::open(Vendor::Nvidia, index)?),
            Self::Hip => Arc::new(Gpu::open(Vendor::Amd, index)?),
            Self::LevelZero => Arc::new(LevelZero::open(index)?),
        })
    }
}

/// The default settings, changed by the `RINGWRIGHT_*` environment variables that are set.
pub fn config_from_env() -> Result<Config> {
    let mut config = Config::default();
    for variable in Config::VARIABLES {
        if let Some(value) = std::env::var_os(variable).filter(|value| !value.is_empty()) {
            let applied = config.set(variable, &value.to_string_lossy());
            applied.map_err(|cause| Error::Invalid(format!("{variable}: {cause}")))?;
        }
    }
    Ok(config)
}

/// A GPU or the host, with its memory ledger and staging pool. Open it once and clone it.
#[derive(Clone)]
pub struct Device {
    pub(crate) context: Arc<Context>,
    /// It is set if the device can use a program's own streams.
    pub(crate) gpu: Option<Arc<Gpu>>,
    /// It serves snapshots for as long as any device lives.
    _server: Option<Arc<Server>>,
    opened_by_process: u32,
}

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Held by communicators and the staging pool.
    pub library: u64,
    /// Held by [`Buffer`](crate::Buffer)s.
    pub buffers: u64,
    /// Free, as the driver reports it.
    pub free: u64,
    /// The device's capacity.
    pub total: u64,
}

impl Device {
    /// Opens device number `index` of a backend.
    pub fn open(backend: Backend, index: usize, config: Config) -> Result<Self> {
        let Some(vendor) = backend.vendor() else {
            return Ok(Self::from_context(Context::new(backend.open(index)?, config)));
        };
        let gpu = Arc::new(Gpu::open(vendor, index)?);
        Ok(Self { gpu: Some(gpu.clone()), ..Self::from_context(Context::new(gpu, config)) })
    }

    /// The same device with other settings, and a ledger and a pool of its own.
    pub fn with_config(&self, config: Config) -> Self {
        let context = ContextDesc { config, ..self.context.desc() }.build();
        Self { gpu: self.gpu.clone(), ..Self::from_context(context) }
    }

    #[doc(hidden)]
    pub fn from_context(context: Arc<Context>) -> Self {
        sampler::register(&context);
        Self { _server: crate::watch::server::shared(), ..Self::unwatched(context) }
    }

    /// A device that no snapshot shows.
    #[doc(hidden)]
    pub fn unwatched(context: Arc<Context>) -> Self {
        Self { context, gpu: None, _server: None, opened_by_process: process_id() }
    }

    #[doc(hidden)]
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The product's name.
    pub fn name(&self) -> &str {
        &self.hal().capabilities().name
    }

    /// Who holds the device's memory.
    pub fn memory(&self) -> Result<MemoryUse> {
        ringwright_net::collect();
        let driver = self.hal().allocator().memory_info()?;
        let totals = self.context.memory.totals();
        Ok(MemoryUse {
            library: totals.library,
            buffers: totals.all - totals.library,
            free: driver.free,
            total: driver.total,
        })
    }

    /// Whether this process is a forked child of the one that opened the device.
    pub fn is_inherited(&self) -> bool {
        self.opened_by_process != process_id()
    }

    pub(crate) fn hal(&self) -> &dyn hal::Device {
        &*self.context.device
    }

    pub(crate) fn require_own(&self) -> Result<()> {
        require!(!self.is_inherited(), "a forked child cannot use its parent's communicators");
        Ok(())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.context.device, &other.context.device)
    }
}
